# Zone c was lost, and a2 holds its vote. c1 came back four seconds ago.
config: {zone_tag: zone}
leader: a1
servers:
  - {id: a1, tags: {zone: a}}
  - {id: a2, tags: {zone: a}}
  - {id: b1, tags: {zone: b}}
  - {id: b2, tags: {zone: b}, suffrage: non-voter}
  - {id: c1, tags: {zone: c}, suffrage: non-voter, for: 4s}
