"""The protocol between the services: messages, their encoding, and the encrypted sockets."""
