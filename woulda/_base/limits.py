"""The budgets that every limit comes from.

A job counts its cost in the unit of one of them before it starts. Past the budget it is refused, or takes a cheaper
method and says so. docs/limits.md lists what counts against each.
"""

MAX_OBJECTS = 100_000  # things that Python handles one at a time: variables, arms, cells of a grid, terms of a formula
MAX_COMBINATIONS = 1_000_000  # things that arrays list one to a row: states, outcomes, edges, the steps of an episode
MAX_TABLE_NUMBERS = 2**27  # in the working tables of one job, which is a gigabyte
MAX_STORED_NUMBERS = 2**31  # in what a user asked to have: a sample, a log, a batch of runs
MAX_OPERATIONS = 2**31  # of compiled arithmetic for one exact answer, which is some seconds
MAX_NESTING = 100  # levels of brackets or operations in a text
MAX_TEXT_BYTES = 200_000_000  # of a model, experiment, policy or graph, once unpacked
