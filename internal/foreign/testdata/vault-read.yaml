data:
  failure_tolerance: 0
  healthy: false
  leader: v1
  servers:
    v1:
      address: 127.0.0.1:38211
      healthy: true
      id: v1
      last_contact: 0s
      last_index: 44
      last_term: 3
      name: v1
      node_status: alive
      node_type: voter
      stable_since: "2026-12-26T19:51:51.994387697Z"
      status: leader
      version: 2.0.1
    v2:
      address: 127.0.0.1:38212
      healthy: true
      id: v2
      last_contact: 4.344701518s
      last_index: 44
      last_term: 3
      name: v2
      node_status: alive
      node_type: voter
      stable_since: "2026-12-26T19:51:55.996119214Z"
      status: voter
      version: 2.0.1
    v3:
      address: 127.0.0.1:38213
      healthy: false
      id: v3
      last_contact: 18.588231364s
      last_index: 44
      last_term: 3
      name: v3
      node_status: alive
      node_type: voter
      stable_since: "2026-12-26T19:51:56.496493938Z"
      status: voter
      version: 2.0.1
  voters:
  - v1
  - v2
  - v3
lease_duration: 0
lease_id: ""
mount_type: system
renewable: false
request_id: e3601902-e2e9-4f3a-e57f-ca399d34d95e
warnings: null
