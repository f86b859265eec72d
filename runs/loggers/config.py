"""The setting `loggers`, and the classes that it names."""

from typing import Annotated, Any

from pydantic import model_validator

from ...core.arguments import check_arguments
from ...core.errors import ConfigError
from ...core.extras import install_command, require
from ...core.imports import built_in_or_import_path, import_class
from ...core.settings import Arguments, Settings

_BUILT_IN = {
    "mlflow": f"{__package__}.mlflow:MlflowLogger",
    "wandb": f"{__package__}.wandb:WandbLogger",
}


class LoggerConfig(Settings):
    type: Annotated[str, built_in_or_import_path(*_BUILT_IN)]
    args: Arguments = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, written: Any) -> Any:
        return {"type": written} if isinstance(written, str) else written

    def find_class(self) -> Any:
        if self.type in _BUILT_IN:
            require(self.type, f"The {self.type!r} extra", install_command(self.type))
        found = import_class(_BUILT_IN.get(self.type, self.type), object, "loggers")
        if not hasattr(found, "after_update"):
            raise ConfigError(f"loggers: {self.type} needs a method after_update(metrics).")
        check_arguments(found, self.args, "The logger's args")
        return found
