"""Finding a model's modules in the names that an exporter gave to its operators and constants."""

import re

#: torch's name for a parameter, and torch.export's.
_PARAMETER = re.compile(r"(?:.*::p_)?(?P<module>.+)[._](?:weight|bias)")


def scope_in(path: str) -> str:
    """Return the module in a path such as "/layer1/layer1.0/conv1/Conv", as torch and TensorFlow write them."""
    modules = path.strip("/").split("/")[:-1]
    # torch repeats a container's name in its items' names.
    following = [*modules[1:], ""]
    kept = [module for module, item in zip(modules, following, strict=False) if not item.startswith(f"{module}.")]
    return ".".join(kept)


def module_of(constant: str) -> str:
    parameter = _PARAMETER.fullmatch(constant)
    return parameter["module"] if parameter else ""


def telling_name(name: str, operator_type: str) -> str:
    """Return an operator's name, unless that is only its type and a number."""
    is_numbered = re.fullmatch(rf"/?(node_)?{re.escape(operator_type)}[_\d]*", name, re.IGNORECASE)
    return "" if is_numbered else name
