"""The calling convention of XlaCallModule and jax.export. Every rule that depends on its version is here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from callmodule.errors import CallModuleError, listed

OLDEST_VERSION, NEWEST_VERSION = 4, 10
CHECKS = ("platform", "shape_assertions")


class Convention(NamedTuple):
    version: int | None = None
    """None if it was not stated. Then the restrictions of particular versions do not apply."""
    platforms: tuple[str, ...] = ()
    """In lower case. Empty means that the module runs anywhere."""
    dim_args_spec: tuple[str | int, ...] = ()
    """For each leading dimension argument, "argument.axis" to read it from, or its value."""
    disabled_checks: tuple[str, ...] = ()
    has_token_input_output: bool | None = None
    """XlaCallModule's attribute; None for other sources."""

    @property
    def has_platform_index(self) -> bool:
        return len(self.platforms) > 1

    @property
    def leading_arguments(self) -> int:
        """How many of main's first arguments the runtime supplies."""
        return self.has_platform_index + len(self.dim_args_spec)

    @property
    def checks_shapes(self) -> bool:
        return "shape_assertions" not in self.disabled_checks

    @property
    def enforces_assertions(self) -> bool:
        return self.checks_shapes and (self.version is None or self.version >= 7)

    def runs_on(self, platform: str) -> bool:
        return not self.platforms or platform in self.platforms or "platform" in self.disabled_checks

    def platform_index(self, platform: str) -> int:
        if not self.runs_on(platform):
            raise CallModuleError(
                f"the platform {platform} is not among the platforms required by the module: {listed(self.platforms)}. "
                "Export it for this platform, or disable the check 'platform' to run its first platform's code here"
            )
        return self.platforms.index(platform) if platform in self.platforms else 0

    def check(self) -> None:
        if self.version is None:
            return
        if self.version < OLDEST_VERSION:
            raise CallModuleError(
                f"calling convention version {self.version} is not supported anymore: it must be >= {OLDEST_VERSION}"
            )
        if self.version > NEWEST_VERSION:
            raise CallModuleError(
                f"calling convention version {self.version} is not supported by this release of callmodule: "
                f"it must be <= {NEWEST_VERSION}"
            )
        if self.version >= 5 and any(isinstance(entry, str) for entry in self.dim_args_spec):
            raise CallModuleError(f"dim_args_spec is not supported in version {self.version}, only in version 4")

    def require_platforms(self) -> None:
        """For sources that state their platforms, where an empty list is not just an omission."""
        if self.version is not None and self.version >= 6 and not self.platforms:
            raise CallModuleError(f"a module of version {self.version} must have non-empty platforms")

    def check_tokens(self, arguments: Sequence[int], results: Sequence[int]) -> None:
        """Check that main's tokens are where `has_token_input_output` says. Positions skip the leading arguments."""
        if self.has_token_input_output is None or self.version is None or self.version >= 9:
            return
        expected = [0] if self.has_token_input_output else []
        if list(arguments) != expected or list(results) != expected:
            raise CallModuleError(
                f"before version 9, main has one token, first among its arguments and results, if and only if "
                f"has_token_input_output is set. It is {self.has_token_input_output}, and the tokens are "
                f"arguments {list(arguments)} and results {list(results)}"
            )


def platform_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.lower() for name in names)


def known_checks(names: Iterable[str]) -> tuple[str, ...]:
    """The checks among `names` that act at run time. As in TensorFlow, other names are ignored."""
    return tuple(sorted({name.strip().lower() for name in names}.intersection(CHECKS)))
