"""All that a step can reach and change, other than the state that the engine keeps in step."""
