"""Validation of the built-in tasks' options."""

from typing import Any

from pydantic import ValidationError

from ...common.config import Section, convert_validation_error


def validate_options[Options: Section](model: type[Options], options: dict[str, Any]) -> Options:
    try:
        return model.model_validate(options)
    except ValidationError as error:
        raise convert_validation_error(error, list(model.model_fields), kind="task option") from None
