"""Tool declarations, tool results and answer schemas, as clients variously write them."""

import json
from random import Random
from typing import Any

from demo.text.facts import phrases, words
from demo.text.prose import gibberish

Json = dict[str, Any]

SKIES = words("sunny cloudy rainy snowy windy foggy stormy clear")
_TOOL_DESCRIPTIONS = phrases("""Get the weather in a city. | Get the current weather for a city |
    Look up today's weather. | Returns the current temperature and sky in a given city.""")
_CITY_DESCRIPTIONS = phrases("The city | The name of the city. | City name")


def tool(name: str, argument: str, description: str | None = None) -> Json:
    function = {"name": name, "parameters": _object_of(argument)}
    if description:
        function["description"] = description
    return {"type": "function", "function": function}


def answer_format(name: str = "answer") -> Json:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": _object_of("answer")}}


def draw_tools(rng: Random) -> list[Json]:
    description = rng.choice([None, None, gibberish(rng), *_TOOL_DESCRIPTIONS])
    weather = tool("get_weather", "city", description)
    function = weather["function"]
    _vary(rng, function["parameters"])
    if rng.random() < 0.3:
        city = function["parameters"]["properties"]["city"]
        city["description"] = rng.choice([gibberish(rng), *_CITY_DESCRIPTIONS])
    # Hosts fill in the fields that a client left out.
    if rng.random() < 0.3:
        function.setdefault("description", None)
    if rng.random() < 0.4:
        function["strict"] = rng.choice([True, False, None])
    tools = [weather]
    if rng.random() < 0.15:
        other = rng.choice([("get_time", "zone"), ("search", "query"), ("add_note", "text")])
        tools.insert(rng.randrange(2), tool(*other, rng.choice([None, gibberish(rng)])))
    return tools


def draw_answer_format(rng: Random) -> Json:
    response_format = answer_format(rng.choice(["answer", "Answer", "reply", "result"]))
    _vary(rng, response_format["json_schema"]["schema"])
    return response_format


def weather_report(rng: Random, city: str, sky: str, degrees: int) -> str:
    if rng.random() < 0.3:
        return rng.choice([f"{sky}, {degrees} degrees", f"{degrees} degrees and {sky}"])
    fields: list[tuple[str, Any]] = [
        (rng.choice(["sky", "sky", "weather", "condition"]), sky),
        (rng.choice(["temperature", "temperature", "degrees", "celsius"]), degrees),
    ]
    if rng.random() < 0.3:
        fields.append(("city", city))
    rng.shuffle(fields)
    return json.dumps(dict(fields), separators=rng.choice([None, None, (",", ":")]))


def _object_of(field: str) -> Json:
    return {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]}


def _vary(rng: Random, schema: Json) -> None:
    if rng.random() < 0.4:
        schema["additionalProperties"] = False
    if rng.random() < 0.15:
        del schema["required"]
    if rng.random() < 0.2:  # as pydantic writes it
        schema["title"] = rng.choice(["Answer", "Reply", "Weather"])
        for name, field in schema["properties"].items():
            field["title"] = name.title()
