"""Ed25519 signatures over the manifest, which in turn holds the checksum of every file."""

import os
from pathlib import Path
from typing import Any, cast

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from sdk.errors import GuardError


def public_key_pem(source: str | os.PathLike[str] | bytes | Ed25519PublicKey) -> bytes:
    """From a PEM file's path, its content, or a key object."""
    try:
        if isinstance(source, str) and source.lstrip().startswith("-----"):
            source = source.encode()
        if isinstance(source, str | os.PathLike):
            source = Path(source).read_bytes()
        key = load_pem_public_key(source) if isinstance(source, bytes) else source
    except (OSError, ValueError) as error:
        raise GuardError(f"Cannot read the public key ({error}). Pass the .pub file from `builder keygen`.") from error
    if not isinstance(key, Ed25519PublicKey):
        raise GuardError("The public key is not an Ed25519 key. Make a pair with `builder keygen`.")
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def verify(manifest: bytes, signature: bytes, public_key: Any) -> None:
    pem = public_key_pem(public_key)
    try:
        cast(Ed25519PublicKey, load_pem_public_key(pem)).verify(signature, manifest)
    except InvalidSignature:
        raise GuardError(
            "The signature in manifest.sig does not match manifest.json: the bundle was altered, or signed with "
            "another key. Do not use it."
        ) from None
