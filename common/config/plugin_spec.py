"""How a setting names a plug-in or a wrapper: `name`, `module:Class`, or either with arguments in brackets."""

import ast
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError


@dataclass(frozen=True)
class PluginSpec:
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def is_user_defined(self) -> bool:
        return ":" in self.name

    @property
    def short_name(self) -> str:
        """The name without its module."""
        return self.name.rpartition(":")[2]

    @staticmethod
    def parse(text: str, kind: str) -> "PluginSpec":
        """`kind` names the setting's value in an error message."""
        name, bracket, rest = text.strip().partition("(")
        try:
            match ast.parse(f"plugin({rest if bracket else ')'}", mode="eval").body:
                case ast.Call(ast.Name(), arguments, keywords) if all(keyword.arg for keyword in keywords):
                    values = {str(keyword.arg): _evaluate_literal(keyword.value) for keyword in keywords}
                    return PluginSpec(name.strip(), tuple(map(_evaluate_literal, arguments)), values)
        except (SyntaxError, ValueError, TypeError):
            pass
        raise InputError(
            f"Cannot read the {kind} {text!r}. "
            "Write module:Name, or module:Name(key=value, ...) with Python's literals."
        )


def _evaluate_literal(node: ast.expr) -> Any:
    """Python's literals, and TOML's spelling of the booleans."""
    if isinstance(node, ast.Name) and node.id in ("true", "false"):
        return node.id == "true"
    return ast.literal_eval(node)
