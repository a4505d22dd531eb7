"""CURVE keys. The learner and the critic share the service key; the actor key authenticates only actors."""

import os
from pathlib import Path
from typing import Annotated

import tomli_w
import zmq
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..config.parsing import read_toml
from ..errors import InputError

Z85 = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    service_public: Z85
    actor_public: Z85
    actor_secret: Z85
    service_secret: Z85 | None = None

    def __repr_args__(self) -> list:
        return []  # keep the secrets out of logs and tracebacks

    @staticmethod
    def generate() -> "Keys":
        service, actor = ([key.decode() for key in zmq.curve_keypair()] for _ in range(2))
        return Keys(service_public=service[0], service_secret=service[1], actor_public=actor[0], actor_secret=actor[1])

    def get_actor_keys(self) -> "Keys":
        return self.model_copy(update={"service_secret": None})

    def get_pair(self, service: bool) -> tuple[bytes, bytes]:
        """The public and the secret key of a service or of an actor."""
        if not service:
            return self.actor_public.encode(), self.actor_secret.encode()
        assert self.service_secret is not None
        return self.service_public.encode(), self.service_secret.encode()


def write_keys(path: Path) -> Path:
    """Write new keys to `path` and the actors' subset to `path`.actor, with mode 0600. Returns the latter path."""
    keys, actor_path = Keys.generate(), Path(f"{path}.actor")
    for target in (path, actor_path):
        if os.path.lexists(target):
            raise InputError(f"{target} exists, and a run may depend on it. Choose another name, or remove it first.")
    for target, content in ((path, keys), (actor_path, keys.get_actor_keys())):
        try:
            with open(target, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(tomli_w.dumps(content.model_dump(exclude_none=True)))
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}. Choose another path.") from None
    return actor_path


def read_keys(path: Path, service: bool) -> Keys:
    try:
        keys = Keys.model_validate(read_toml(path))
        if service and keys.service_secret is None:
            raise InputError(f"{path} is an actor's key. A learner or a critic needs the file without '.actor'.")
        public, secret = keys.get_pair(service)
        if zmq.curve_public(secret) == public:
            return keys
    except (ValidationError, zmq.ZMQError):
        pass
    raise InputError(f"{path} is not a valid key file. Copy it again, or make a new one with `vsmm keygen FILE`.")
