# c failed a minute ago, and d has just been listed to replace it.
config: {min_quorum: 3, dead_server_threshold: 5m}
leader: a
servers:
  - id: a
  - id: b
  - id: c
    status: failed
    for: 1m
  - id: d
    suffrage: none
