"""Abstract array specs, and shape-only tracing of dataloaders and training steps."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapespec.contracts.checked import checked
    from shapespec.contracts.checking import check
    from shapespec.contracts.import_hook import ImportHook, install_import_hook
    from shapespec.contracts.spec import Spec
    from shapespec.core.dims import Dim, dims
    from shapespec.core.errors import InconclusiveError, ShapeSpecError
    from shapespec.core.struct import ShapeDtypeStruct, spec_of
    from shapespec.report.findings import Finding, Report
    from shapespec.run.driver.dry_run import dry_run
    from shapespec.run.loaders.spec_dataset import SpecDataset
    from shapespec.run.loaders.summary import Variant
    from shapespec.run.loaders.trace import LoaderTrace, trace_loader
    from shapespec.shapes.eval_shape import eval_shape
    from shapespec.shapes.evaluation import SampledShapeWarning, ShapeSpecWarning
    from shapespec.shapes.rules import register_rule

__version__ = "0.3.0"

__all__ = [
    "Dim",
    "Finding",
    "ImportHook",
    "InconclusiveError",
    "LoaderTrace",
    "Report",
    "SampledShapeWarning",
    "ShapeDtypeStruct",
    "ShapeSpecError",
    "ShapeSpecWarning",
    "Spec",
    "SpecDataset",
    "Variant",
    "check",
    "checked",
    "dims",
    "dry_run",
    "eval_shape",
    "install_import_hook",
    "register_rule",
    "spec_of",
    "trace_loader",
]

# Loaded on first use, so that the pytest plugin and `--help` cost nothing.
_LAZY = {
    "Dim": "core.dims",
    "Finding": "report.findings",
    "ImportHook": "contracts.import_hook",
    "InconclusiveError": "core.errors",
    "LoaderTrace": "run.loaders.trace",
    "Report": "report.findings",
    "SampledShapeWarning": "shapes.evaluation",
    "ShapeDtypeStruct": "core.struct",
    "ShapeSpecError": "core.errors",
    "ShapeSpecWarning": "shapes.evaluation",
    "Spec": "contracts.spec",
    "SpecDataset": "run.loaders.spec_dataset",
    "Variant": "run.loaders.summary",
    "check": "contracts.checking",
    "checked": "contracts.checked",
    "dims": "core.dims",
    "dry_run": "run.driver.dry_run",
    "eval_shape": "shapes.eval_shape",
    "install_import_hook": "contracts.import_hook",
    "register_rule": "shapes.rules",
    "spec_of": "core.struct",
    "trace_loader": "run.loaders.trace",
}

if not TYPE_CHECKING:  # hidden, or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'shapespec' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"shapespec.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
