// Package route sends clients to healthy servers, by weight.
//
// An [Instance] is one place where a service can be reached, with checks that tell how it is and
// [Weights] that tell its share of the traffic. A [Table] has the instances of one moment, and a
// [Source] gives the current Table. Three things read a Source: a [Picker] for Go clients,
// [NewHandler] for JSON over HTTP, and package dnsserver for everybody else.
//
// A [Feed] is the Source that follows the autopilot. Run one on every server:
//
//	feed, err := route.NewFeed(handler, route.FeedOptions{Service: "db"}) // an *operator.Handler
//	go feed.Run(ctx)
//	readers := route.NewPicker(feed, route.Query{Service: "db", Tags: []string{route.TagReadReplica}})
//	instance, err := readers.Pick()
//
// For instances from elsewhere, call [NewTable]. A Table is a Source that never changes.
//
// The model is Consul's. An instance has the worst status of its checks. It gets traffic by one
// weight while it is passing and by another while it is warning, and none while it is critical or
// in maintenance. route/README.md has the rules in full.
package route
