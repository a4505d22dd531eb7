"""Code shared by all services: configuration, data types, storage, the wire protocol and metrics."""
