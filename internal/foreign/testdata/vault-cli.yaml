FailureTolerance: 0
Healthy: false
Leader: v1
NonVoters: null
OptimisticFailureTolerance: 0
RedundancyZones: null
Servers:
  v1:
    Address: 127.0.0.1:38211
    Healthy: true
    ID: v1
    LastContact: 0s
    LastIndex: 44
    LastTerm: 3
    Name: v1
    NodeStatus: alive
    NodeType: voter
    RedundancyZone: ""
    StableSince: "2026-12-26T19:51:51.994387697Z"
    Status: leader
    UpgradeVersion: ""
    Version: 2.0.1
  v2:
    Address: 127.0.0.1:38212
    Healthy: true
    ID: v2
    LastContact: 3.844675743s
    LastIndex: 44
    LastTerm: 3
    Name: v2
    NodeStatus: alive
    NodeType: voter
    RedundancyZone: ""
    StableSince: "2026-12-26T19:51:55.996119214Z"
    Status: voter
    UpgradeVersion: ""
    Version: 2.0.1
  v3:
    Address: 127.0.0.1:38213
    Healthy: false
    ID: v3
    LastContact: 18.088205589s
    LastIndex: 44
    LastTerm: 3
    Name: v3
    NodeStatus: alive
    NodeType: voter
    RedundancyZone: ""
    StableSince: "2026-12-26T19:51:56.496493938Z"
    Status: voter
    UpgradeVersion: ""
    Version: 2.0.1
Upgrade: null
Voters:
- v1
- v2
- v3
