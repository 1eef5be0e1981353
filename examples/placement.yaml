hosts:
  - {id: a1, tags: {zone: a}}
  - {id: a2, tags: {zone: a}} # new
  - {id: b1, tags: {zone: b}, down: true}
  - {id: b2, tags: {zone: b}}
  - {id: c1, tags: {zone: c}, capacity: 2}
  - {id: c2, tags: {zone: c, class: storage}}
shards:
  - id: orders
    tags: {placement:member: 3, placement:vary: zone}
    replicas: [{host: a1}, {host: b1}, {host: c1}]
  - id: users
    tags: {placement:member: 3, placement:vary: zone, placement:replica:read: 2;class=storage}
    replicas: [{host: a1}, {host: b2}, {host: c1}]
