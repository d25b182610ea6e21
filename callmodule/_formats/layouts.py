"""Which files make up a model, in a folder or in an archive."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from callmodule.errors import CallModuleError, listed

SAVED_MODEL = "saved_model.pb"
_META = r"functions/([^/]+)\.meta"
_MODEL_SUFFIXES = (".bundle", ".bytecode", ".hlo", ".jaxexport", ".mlir", ".mlirbc", ".pb", ".stablehlo", ".vhlo")
_BESIDE_A_MODEL = r"(?i)(^|/)(readme|licen[cs]e|notice)[^/]*$|\.(md|json|jinja|ya?ml|npy|npz|safetensors|eqx|py)$"
_OF_SAVED_MODEL = r"saved_model\.pb|variables/variables\.[^/]*|assets/[^/.][^/]*"
_OF_TORCH_XLA = r"(functions|data|constants)/[^/]+"


def is_model_folder(path: Path) -> bool:
    return (path / SAVED_MODEL).is_file() or any(path.glob("functions/*.meta"))


def has_model_suffix(name: str) -> bool:
    return name.endswith(_MODEL_SUFFIXES)


def is_beside_a_model(name: str) -> bool:
    """Whether a file is of a kind that comes with a model, such as a licence or weights."""
    return bool(re.search(_BESIDE_A_MODEL, name))


def torch_functions(names: Iterable[str]) -> list[str]:
    return [found[1] for name in names if (found := re.fullmatch(_META, name))]


def paths(path: Path) -> dict[str, Path]:
    """Each file by its name in the model's folder, or the one file by the empty name."""
    if path.name == SAVED_MODEL and path.is_file():
        path = path.parent
    # Alone, torch_xla's module would take its arguments in another order.
    if path.suffix in (".bytecode", ".mlir", ".meta") and path.is_file() and path.with_suffix(".meta").is_file():
        root, is_text = (
            path.absolute().parent.parent,
            path.suffix == ".mlir" or not path.with_suffix(".bytecode").exists(),
        )
        files = [path.with_suffix(".meta"), path.with_suffix(".mlir" if is_text else ".bytecode")]
        arrays = _listed(root, "data/*", "constants/*") if path.absolute().parent.name == "functions" else {}
        return {f"functions/{file.name}": file for file in files} | arrays
    if not path.is_dir():
        return {"": path}
    if not is_model_folder(path):
        raise CallModuleError(
            f"{path} is a folder with no {SAVED_MODEL} and no functions/*.meta; name a model file, or the folder of a "
            "SavedModel or of torch_xla"
        )
    if (path / SAVED_MODEL).is_file():
        return _listed(path, SAVED_MODEL, "variables/variables.*", "assets/*")
    return _listed(path, "functions/*", "data/*", "constants/*")


def _listed(folder: Path, *patterns: str) -> dict[str, Path]:
    found = [file for pattern in patterns for file in sorted(folder.glob(pattern)) if not file.name.startswith(".")]
    return {file.relative_to(folder).as_posix(): file for file in found if not file.is_dir()}


def in_archive(names: Collection[str]) -> dict[str, str]:
    """As `paths`, for the one model among an archive's members."""
    for mark, parts in ((re.escape(SAVED_MODEL), _OF_SAVED_MODEL), (_META, _OF_TORCH_XLA)):
        roots = sorted({found[1] for name in names if (found := re.fullmatch(f"((?:.*/)?){mark}", name))})
        if len(roots) > 1:
            raise CallModuleError(f"the archive holds several models: {listed(roots)}. Unpack it, and name one")
        if roots:
            inside = {name.removeprefix(roots[0]): name for name in sorted(names) if name.startswith(roots[0])}
            return {own: name for own, name in inside.items() if re.fullmatch(parts, own)}
    if any(name.endswith(("data.pkl", "model.weights.h5", "archive_format")) for name in names):
        raise CallModuleError("this is a zip archive of PyTorch or Keras; export the model to StableHLO")
    models = list(filter(has_model_suffix, names)) or [name for name in names if not is_beside_a_model(name)]
    if len(models) != 1:
        what = "several files that could be the model" if models else "no model"
        raise CallModuleError(
            f"this zip archive or tar archive holds {what}: {listed(models or names)}. Unpack it, and name the model"
        )
    return {"": models[0]}
