"""What both kinds of spec share: strict fields with their YAML names, and the rule for a resource's name."""

import difflib
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, JsonValue, model_validator
from pydantic.alias_generators import to_camel

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
NAME_LENGTH = 63 - len("-postprocess")
NAME_RULE = f"must be at most {NAME_LENGTH} lower-case letters, digits and inner dashes"

Object = dict[str, JsonValue]


def _add_rules(schema: dict[str, Any], spec: type["Spec"]) -> None:
    schema["rules"] = list(spec.rules.items())  # It is a list, because pydantic would sort a mapping.


class Spec(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )
    rules: ClassVar[dict[str, str]] = {}
    """Error messages by their CEL rule. The API server runs these in place of the class's validators."""

    def as_written(self) -> dict[str, Any]:
        """Return the fields that were given, under their YAML names."""
        return self.model_dump(by_alias=True, exclude_unset=True)

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [str(field.alias) for field in cls.model_fields.values()]
        for key in data:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
                raise ValueError(f"unknown field {key!r}: {hint}")
        # A null field counts as left out, as it does for the API server.
        return {key: value for key, value in data.items() if value is not None}
