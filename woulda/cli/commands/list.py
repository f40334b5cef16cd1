"""`woulda list`."""

import json
import textwrap

from woulda.cli.commands import Json


def command(as_json: Json = False) -> None:
    """List the problems, textbook models, agents and studies."""
    from woulda.agents.registry import built_in
    from woulda.envs import catalogue_index
    from woulda.experiments import studies
    from woulda.scm_core import textbook

    sections = {
        "problems": {name: catalogue_index.description(name) for name in catalogue_index.names()},
        "models": textbook.names(),
        "agents": {name: entry.factory.__doc__ or "" for name, entry in built_in().items()},
        "studies": studies.names(),
    }
    firsts = {
        title: {name: " ".join(text.split("\n\n")[0].split()) for name, text in entries.items()}
        for title, entries in sections.items()
    }
    if as_json:
        print(json.dumps(firsts, indent=1))
        return
    for title, entries in firsts.items():
        print(title.capitalize())
        for name, text in entries.items():
            print(f"  {name:<28}{textwrap.shorten(text, 88, placeholder='...')}")
        print()
