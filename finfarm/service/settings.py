"""What an operator can set for a server or a worker, each as FINFARM_<NAME> in the environment."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from finfarm.core import RefusedError

# A header cannot begin or end with white space, and a token that comes from a file often does.
Token = Annotated[SecretStr, Field(min_length=16), BeforeValidator(str.strip)]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FINFARM_", env_ignore_empty=True, frozen=True)

    token: Token | None = None
    read_token: Token | None = None
    max_body_bytes: PositiveInt = 64 << 20
    max_json_values: PositiveInt = 4_000_000
    max_lines: PositiveInt = 10_000_000
    max_problems: PositiveInt = 50_000
    max_tensor_bytes: PositiveInt = 256 << 30
    max_unfinished_jobs: PositiveInt = 1000
    worker_timeout_seconds: float = Field(default=30, ge=1, le=3600)  # without a heartbeat, before it is lost
    drain_seconds: float = Field(default=30, ge=0, le=86_400)  # that a stopping worker's task may run on
    log_level: Level = "info"

    @staticmethod
    def read() -> "Settings":
        try:
            return Settings()
        except ValidationError as error:  # its own text would quote a token
            faults = (f"FINFARM_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
            raise RefusedError("; ".join(faults)) from None

    @property
    def tokens(self) -> list[str]:
        return [token.get_secret_value() for token in (self.token, self.read_token) if token]
