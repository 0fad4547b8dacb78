"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A model file, a run directory, a zoo name or an hf:// URI.")]
Unit = Annotated[
    str | None, Option(help="celsius, kelvin or fahrenheit, for files that state no unit.")
]
Gain = Annotated[float | None, Option(help="For sensor counts: Celsius = gain * count + offset.")]
Offset = Annotated[float | None, Option(help="See --gain.")]
MinScore = Annotated[
    float | None, Option(min=0, max=1, help="Overrides the model's score threshold.")
]
ListAll = Annotated[bool, Option("--list-all", help="List all affected files, not the first ten.")]
