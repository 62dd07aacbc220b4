"""Puts the elementwise rules into the loops that Inductor generates. Nothing here loads before Inductor does."""

from gradops._after_import import after_import


def register() -> None:
    after_import("torch._inductor.compile_fx", _attach)


def _attach() -> None:
    from gradops._integrations.inductor import lowering

    lowering.attach()
