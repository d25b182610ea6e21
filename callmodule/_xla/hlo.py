"""XLA's own parser and printer of HLO, and its conversions to and from StableHLO."""

import re

from jaxlib import _hlo, _jax

from callmodule.errors import CallModuleError, gist

Failure = (ValueError, RuntimeError)


def parse(text: str) -> bytes:
    try:
        return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    except Failure as error:
        # Newer releases print this on topk, which in older ones is always stable.
        older = re.sub(r"(\btopk\(.*), is_stable=\w+", r"\1", text)
        if 'unexpected attribute "is_stable"' in str(error) and older != text:
            return parse(older)
        place = re.search(r"was parsing (\d+):\d+: error: (.*)", str(error))
        cause = f"line {place[1]}: {gist(place[2])}" if place else gist(error)
        raise CallModuleError(f"cannot parse the HLO text: {cause}") from None


def to_text(proto: bytes, *, large_constants: bool = True) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = large_constants
    return str(_hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options))


def to_stablehlo(proto: bytes) -> bytes:
    return bytes(_jax.mlir.hlo_to_stablehlo(proto))


def from_stablehlo(module: bytes) -> bytes:
    computation = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False, return_tuple=False)
    return bytes(computation.as_serialized_hlo_module_proto())
