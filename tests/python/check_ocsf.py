"""Holds each JSON line of a file against the official OCSF 1.8.0 schema, and prints how many passed."""

import functools
import json
import sys
from pathlib import Path

import jsonschema
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

SCHEMA = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))


@functools.cache
def validator(class_uid, profiles):
    name = SCHEMA.lookup_class_name_from_uid(class_uid=class_uid)
    schema = SCHEMA.get_class_schema(class_name=name, profiles=list(profiles))
    return jsonschema.Draft202012Validator(schema)


def main():
    lines = Path(sys.argv[1]).read_text().split("\n")[:-1]
    for line in lines:
        event = json.loads(line)
        errors = validator(
            event["class_uid"], tuple(event["metadata"]["profiles"])
        ).iter_errors(event)
        for error in errors:
            sys.exit(f"{error.json_path}: {error.message}\n{line}")
    print(len(lines))


main()
