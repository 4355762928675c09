"""The twin's secret key, and the keys that sign bundles."""

import hmac
import os
import secrets
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sdk.errors import GuardError
from sdk.signing import public_key_pem


def derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def derive_seed(key: bytes, purpose: str) -> int:
    return int.from_bytes(derive(key, purpose)[:7], "big")


def new_key() -> bytes:
    return secrets.token_hex(32).encode()


def read_key(path: Path) -> bytes:
    """An editor's byte-order mark and line ending are not part of the key."""
    try:
        key = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise GuardError(
            f"Cannot read the key file {path}: {error.strerror}. Leave it out for a random key."
        ) from error
    if not key:
        raise GuardError(f"The key file {path} is empty. Put a long random secret in it.")
    return key


def write_secret(path: Path, content: bytes) -> None:
    """Readable by its owner only, and never over an existing file."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


def make_signing_keys(private_path: Path) -> Path:
    """Write an Ed25519 pair, and return the path of the public half."""
    public_path = private_path.with_name(private_path.name + ".pub")
    if taken := [path for path in (private_path, public_path) if path.exists()]:
        raise GuardError(f"{taken[0]} exists. Keys are never overwritten: choose another name.")
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_secret(private_path, pem)
    public_path.write_bytes(public_key_pem(key.public_key()))
    return public_path


def read_signing_key(path: Path | None) -> Ed25519PrivateKey | None:
    if path is None:
        return None
    try:
        key = serialization.load_pem_private_key(Path(path).read_bytes(), password=None)
    except (OSError, ValueError, TypeError) as error:
        raise GuardError(f"Cannot read the signing key {path}. Pass the private file from `builder keygen`.") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise GuardError(f"{path} is not an Ed25519 key. Make a pair with `builder keygen`.")
    return key
