"""A reward that penalises each place where a JSON answer breaks a schema. See docs/extract.md."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..data.errors import count_and_warn
from ..records import Content, Span
from .alignment import WholeSpan
from .json_answer import JsonAnswer, Node, Place, read_answers
from .protocol import DenseReward, LogMetric

if TYPE_CHECKING:  # only a run that validates waits for these libraries to load
    from jsonschema import ValidationError

_MOST_COST = 10.0
"""Of all of an answer's errors together. Without a limit, a syntax error would pay by hiding many errors."""


class JsonSchema(DenseReward):
    """Penalises each error of a JSON answer against a schema, where it happened.

        an error against the schema, or a repeated key   -1, and at most -10 together
        a syntax error                                   -1, and -10 if the JSON breaks off and cannot be validated
        the whole answer                                 +1 with no error, -1 with any, -11 if it does not parse

    So a valid answer earns 1, and any other less. The reach is "span" unless the run sets another.

    Args:
        schema: A JSON Schema, as a dict or as JSON text. Its `$schema` names the draft, which is 2020-12 by default.
            Each `$ref` must lead to a part of the schema itself: nothing is fetched.

    Example:
        JsonSchema({"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]})
    """

    reach = "span"

    def __init__(self, schema: Mapping[str, Any] | str) -> None:
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for
        from referencing import Registry

        try:
            self.schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        except (TypeError, ValueError) as error:
            raise ValueError(f"JsonSchema takes a schema as a dict or as JSON text: {error}.") from None
        if not isinstance(self.schema, dict):
            raise ValueError(f"JsonSchema takes a schema as a dict or as JSON text, and not {schema!r:.80}.")
        validator_class = validator_for(self.schema, default=Draft202012Validator)
        try:
            validator_class.check_schema(self.schema)
        except SchemaError as error:
            raise ValueError(f"The schema of JsonSchema is not valid at {error.json_path}: {error.message}.") from None
        _check_references(self.schema, dialect=validator_class.ID_OF(validator_class.META_SCHEMA))
        # The validator's default registry would fetch a `$ref` over the network.
        self._validator = validator_class(self.schema, registry=Registry())
        self._counts: Counter[str] = Counter()

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        finished: Sequence[bool] | None = None,
        log_metric: LogMetric | None = None,
        **_columns: object,
    ) -> list[list[Span] | None]:
        """For each completion its spans, of which the last is the whole answer's; or None if the validator fails."""
        rewards: list[list[Span] | None] = []
        for answer in read_answers(completions, completion_texts, finished):
            try:
                rewards.append(self._score(answer))
            except RecursionError:
                count_and_warn("JsonSchema", self._counts, Counter(["scored None, as the schema's $ref went too deep"]))
                rewards.append(None)
        are_valid = [spans[-1].score > 0 for spans in rewards if spans]
        if log_metric is not None and are_valid:
            log_metric("schema_valid", fmean(are_valid))
        return rewards

    def _score(self, answer: JsonAnswer) -> list[Span]:
        errors = [Span(*place, -1.0) for place in answer.faults_of_form]
        if answer.broke_at is not None:
            errors.append(Span(*answer.broke_at, -_MOST_COST))
        elif answer.root is not None:
            for error in self._validator.iter_errors(answer.root.value):
                errors += _penalties(error, answer.root)

        cost = -sum(error.score for error in errors)
        if cost > _MOST_COST:
            errors = [error._replace(score=error.score * _MOST_COST / cost) for error in errors]
        if not answer.parses:
            whole = -(_MOST_COST + 1)
        elif errors:
            whole = -1.0
        else:
            whole = 1.0
        syntax_errors = [Span(*place, -1.0) for place in answer.syntax_errors]
        return [*sorted(errors + syntax_errors), WholeSpan(0, len(answer.text), whole)]


def _penalties(error: "ValidationError", root: Node) -> list[Span]:
    """The spans for one of the validator's errors."""
    from jsonschema.exceptions import best_match

    error = best_match([error])  # of `anyOf` and `oneOf`, the error within the alternative that comes closest
    node = root
    for step in error.absolute_path:
        node = node.children[step]
    cost = 1.0
    if error.validator == "type" and isinstance(error.schema, dict) and isinstance(error.schema.get("required"), list):
        cost += len(error.schema["required"])  # or any other value would cost less than an empty object
    return [Span(*place, -cost) for place in _places(error, node)]


def _places(error: "ValidationError", node: Node) -> list[Place]:
    """Where `error` happened. The validator's path leads to `node`, even if one of its members is at fault."""
    schema: Any = error.schema
    if not isinstance(node.value, dict | list):
        return [node.place]
    if isinstance(error.instance, str):  # `propertyNames` validates each key
        member = node.children.get(error.instance)
        return [member.key_place if member and member.key_place else node.place]

    members = list(node.children.values())
    surplus = []
    if error.validator == "additionalProperties":
        surplus = [member for key, member in node.children.items() if not _is_declared(key, schema)]
    elif error.validator in ("maxItems", "maxProperties"):
        surplus = members[int(schema[error.validator]) :]
    elif error.validator == "items":  # it is `false`
        surplus = members[len(schema.get("prefixItems", ())) :]
    return [member.place_with_key for member in surplus] or [node.place]


def _is_declared(key: str, schema: Mapping[str, Any]) -> bool:
    patterns = schema.get("patternProperties", ())
    return key in schema.get("properties", ()) or any(re.search(pattern, key) for pattern in patterns)


def _check_references(schema: dict[str, Any], dialect: str) -> None:
    """Refuse a `$ref` that leads outside `schema` or nowhere. The validator would find it only during the run."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(dialect)
    root: Resource[Any] = specification.create_resource(schema)
    waiting = [(root, Registry().resolver_with_root(root))]
    seen = set()
    while waiting:
        resource, resolver = waiting.pop()
        if id(resource.contents) in seen or not isinstance(resource.contents, dict):
            continue
        seen.add(id(resource.contents))
        waiting += [(part, resolver.in_subresource(part)) for part in resource.subresources()]
        for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
            reference = resource.contents[keyword]
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(
                    f"The schema of JsonSchema has the {keyword} {reference!r}, which leads to no part of it. Nothing "
                    "is fetched: copy the schema that it names into $defs."
                ) from None
            waiting.append((specification.create_resource(target.contents), target.resolver))
