"""Every time that the checks keep to, in seconds, with its reason.

Those that grow with the job are worked out from these in `exchange/pace.py`.
"""

# The watchdog

# It looks five times a second, which no step shows, and more often while a caller may be waiting.
TICK = 0.2
BUSY_TICK = 0.05
# It leaves the store alone for so long, since this host's ranks may yet appear in shared memory.
STARTING = 1.0
# After a longer gap between two looks the process was suspended, perhaps with its whole job.
LONGEST_GAP = 2.0
# A caller stops waiting for a watchdog that is stuck, as it can be in a log handler.
STUCK_WATCHDOG = 8.0

# Starting and ending

# A store that takes longer to give the job a name is taken to be broken.
JOINING_THE_STORE = 30.0
# After a group's second call, a later round in the store is soon another job's and no restart.
FOLLOWING_A_RESTART = 3.0
# All of a rank's last acts fit in this, so that its exit is never held up for long.
SHUTDOWN = 5.0
# Within that, peers get so long to catch up with what a check has yet to compare.
LAST_COMPARISON = 1.5
# A rank that has had a report stays for its peers to read it: on one host, and beyond a poll.
LINGERING = 0.2
LINGERING_ACROSS_HOSTS = 0.3
# The start-up check looks this often in a small job, and allows as long again for a late look.
START_UP_TICK = 0.25

# The store

# After rank 0 has ended its checks, it destroys its group and so closes its store within this time.
SERVER_CLOSING = 1.0
# A store that takes longer to answer one request is taken to have failed.
REQUEST = 3.0
# Attempts to reconnect back off from the first to the second.
FIRST_RETRY = 0.1
LONGEST_RETRY = 10.0
# A small job publishes its calls, and polls for inquiries, this often.
SHORTEST_PERIOD = 1.0
# A window is read this long after its owner's turn to publish it.
READING_LAG = 0.5
# A neighbour's count has been read by this long after the period in which it was published.
COUNT_LAG = 1.5

# Calls that are held back

# The longest that the checks hold up the program at a time, store requests included.
LONGEST_HOLD = 3.0
# A rank whose budget is spent still gets so long to tell its partners that.
SHORTEST_HOLD = 0.01

# A partner that has not posted for so long may have a familiar call, or no checks.
POSTING = 0.05
# As a job starts, a rank waits so long for its partners to start their checks.
PARTNER_JOINING = 0.5
# Between two looks. Polling by a whole large job must not keep the store from serving the posts.
SHORTEST_PAUSE = 0.0001
PAUSE_PER_RANK = 0.00002
LONGEST_PAUSE = 0.1
# A partner's rest is believed for this much longer, since clocks and arrivals differ.
CLOCK_SLACK = 1.0
# A barrier gives a late peer so long to show whether it first makes a call on another group.
LATE_PEER = 3.0
# A rank that did not confirm what it published is not compared for this long, and that doubles.
FIRST_DISTRUST = 5.0

# Inquiries

# The opener waits so long for snapshots, after the time between two polls.
ANSWERING = 1.5
# It waits less if a rank of its host is surely lost.
ANSWERING_OF_A_LOSS = 0.6
# It waits for ranks to reach a disputed call, and longer if there is no majority without them.
ARRIVAL = 1.0
MAJORITY = 3.0
# It asks the store about each silent rank, and gives that up rather than delay a report.
ASKING_ABOUT_THE_SILENT = 0.5
# If the opener has died, the others conclude this much later.
TAKEOVER = 1.5
# A finished inquiry stays in the store so long, beyond the time between polls.
READING_A_VERDICT = 3.0

# Waits and losses

# A shorter wait is ordinary, and is left out of reports.
BRIEF_WAIT = 0.15
# No warning is given of a deadlock that is this close to being an error.
DEADLOCK_SOON = 2.0
# A call that a rank made just before it left ends within this time.
SETTLING = 0.5
# Gloo raises by itself within this time when a peer's connection closes.
GLOO_RAISING = 0.5
# A living rank can lose its file's lock, but it then writes a note within this time.
STILLNESS = 0.5
# A rank whose exit handlers have ended, and whose process cannot be seen, may run destructors.
EXITING = 8.0
# A call that a dead rank had finished ends well within this time, and torch has noticed that.
UNFINISHED_CALL = 3.0
# The deadline gives the checks so long to find which rank an NCCL error is due to.
EXPLAINING_A_FAILURE = 6.0
# DDP says at once which parameters it has no gradient for, unless it is blocked in a collective.
ASKING_DDP = 0.3
# A watchdog that has not written its note for this long cannot run.
FROZEN = 2.0
# `safecoll status` waits so long for other hosts' ranks, and longer in a large job.
ASKING_FOR_THE_STATUS = 8.0
