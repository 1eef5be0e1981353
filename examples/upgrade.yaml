# Three servers on 1.10.0 have just been listed beside three on 1.9.0.
config: {zone_tag: zone, upgrade_migration: true}
leader: a1
servers:
  - {id: a1, tags: {zone: a}, version: 1.9.0}
  - {id: b1, tags: {zone: b}, version: 1.9.0}
  - {id: c1, tags: {zone: c}, version: 1.9.0}
  - {id: a2, tags: {zone: a}, version: 1.10.0, suffrage: none}
  - {id: b2, tags: {zone: b}, version: 1.10.0, suffrage: none}
  - {id: c2, tags: {zone: c}, version: 1.10.0, suffrage: none}
