"""A reader for each kind of file. Each gives the chosen columns as a `Series`."""
