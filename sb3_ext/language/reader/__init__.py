"""The sentence reader, which turns an instruction in English into a plan of events. Start at `reading.read_plan`."""
