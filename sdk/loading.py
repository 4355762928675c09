"""Starts the best backend that reproduces a bundle's probes."""

import contextlib
from dataclasses import replace

from sdk import backends, probes
from sdk.backends import Backend, Runtime
from sdk.backends.cascade import Cascade
from sdk.bundle import Bundle
from sdk.errors import GuardError


def first_that_works(bundle: Bundle, runtime: Runtime) -> Backend:
    """A runtime that was absent at pack time may lack an operator, or fail the probes."""
    failures = []
    for name in backends.choose(bundle, runtime):
        try:
            return _confirmed(bundle, name, runtime)
        except GuardError as error:
            failures.append(error)
    raise failures[0]


def behind_first_pass(bundle: Bundle, exact: Backend, runtime: Runtime, threshold: float) -> Backend:
    """`exact` alone, if no low precision computes here what it did when its bands were made."""
    for precision in backends.first_passes(bundle, exact):
        with contextlib.suppress(GuardError):
            quick = _confirmed(bundle, exact.name, replace(runtime, precision=precision))
            bands = bundle.manifest.bands[backends.variant(exact.name, precision)]
            return Cascade(quick, exact, precision, bands, threshold)
    return exact


def _confirmed(bundle: Bundle, name: str, runtime: Runtime) -> Backend:
    backend = backends.start(bundle, name, runtime)
    with backends.blaming(name):
        probes.confirm(bundle, backend, runtime.precision)
    return backend
