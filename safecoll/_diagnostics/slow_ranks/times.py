"""The times that the search for slow ranks keeps to, in seconds, each with its reason."""

# The sampler never looks more often than this, which takes about a hundredth of a core.
CLOSE_LOOK_TICK = 0.004
# It does that for at most so long, to compare single calls.
CLOSE_LOOK = 30.0
# With a `slow_after` up to this it always does, since rarer looks would hardly be cheaper.
SHORT_WINDOW = 8.0
# If a look is later than this although the process used no CPU, the process was suspended.
LATE_LOOK = 0.05
# The warning is repeated after at most so long.
LONGEST_SLOW_QUIET = 86400.0
