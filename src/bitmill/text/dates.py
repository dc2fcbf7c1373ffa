"""llguidance's dates and times allow 29 February in any year, the year 0, and a 61st second. Parsers refuse those."""

from typing import Any

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-[0-9]{{2}}|02-([01][0-9]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[tT]{_TIME}"}
_VALUES = ("const", "enum")  # What stands under these is no schema,
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # and the keys under these are no keywords.


def with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(with_real_dates, schema))
    if not isinstance(schema, dict):
        return schema
    found = {keyword: _under(keyword, value) for keyword, value in schema.items()}
    others = found.get("allOf", [])
    if (pattern := _PATTERNS.get(str(schema.get("format")))) and isinstance(others, list):
        found["allOf"] = [*others, {"pattern": pattern}]
    return found


def _under(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: with_real_dates(each) for name, each in value.items()}
    return value if keyword in _VALUES else with_real_dates(value)
