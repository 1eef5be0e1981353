package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPlaceKeepsAvoidsAndDeletes(t *testing.T) {
	out := invoke(`
hosts: [{id: h1}, {id: h2, tags: {class: storage}}]
shards:
- id: misspelt
  tags: {"placement:member": "1", "placement:replica:read": "1;class=stroage"}
  replicas: [{host: h1}, {host: h2, group: read}]
- {id: old, tags: {"placement:delete": old}, replicas: [{host: h1}]}
- {id: wary, tags: {"placement:member": "1"}, replicas: [{host: h1}], avoid: [h1]}
`, "place", "-").stdout
	assert.Contains(t, out, `Moves
  old   delete member on h1  the shard is marked for deletion
  wary  create member on h2  it replaces another
  wary  delete member on h1  the shard avoids its host

`)
	assert.Contains(t, out, `misspelt  read lacks 1  impossible: no host matches "class=stroage", so the group keeps what it has`)
}
