package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/operator"
)

type recoverCommand struct {
	Addresses []string `arg:"" name:"ADDR" help:"Every server that is left, with a vote or without, as for --addr."`
	Apply     bool     `xor:"apply" help:"Carry it out, on servers that run package node. Each then stops, to be started again."`
	JSON      bool     `xor:"apply" help:"Print JSON."`
	yesFlag
}

// A survivor is what one server says of itself.
type survivor struct {
	ID       raft.ServerID      `json:"id"`
	Asked    string             `json:"asked"`
	Standing autopilot.Standing `json:"standing"`

	members []operator.Member
	client  operator.Client
	// led is set if it has a leader. Of its Standing it then has only the Identity.
	led bool
	// own is what it tells for --apply, or why it cannot take part.
	own    operator.Survivor
	ownErr error
}

func (s survivor) suffrage() autopilot.Suffrage { return suffrageIn(s.members, s.ID) }

// A recovery keeps one log, and has the other survivors copy it.
type recovery struct {
	Survivors []survivor      `json:"survivors"` // the most recent log first
	Keep      raft.ServerID   `json:"keep"`
	Wipe      []raft.ServerID `json:"wipe"`
	Lost      []raft.ServerID `json:"lost"`
	// Peers is the peers.json for the server to keep.
	Peers         []peer `json:"peers"`
	MayLoseWrites bool   `json:"may_lose_writes"`
}

type peer struct {
	ID      raft.ServerID      `json:"id"`
	Address raft.ServerAddress `json:"address"`
}

func (c recoverCommand) Run(e *env, all *cli) error {
	// Each must answer for itself, so a list is not one client's choice.
	c.Addresses = splitAddresses(strings.Join(c.Addresses, ","))
	if len(c.Addresses) == 0 {
		return errors.New("no address is given")
	}
	survivors, errs := make([]survivor, len(c.Addresses)), make([]error, len(c.Addresses))
	var asking sync.WaitGroup
	for i, address := range c.Addresses {
		asking.Go(func() { survivors[i], errs[i] = askSurvivor(e, all.Remote, address) })
	}
	asking.Wait()
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	if begun, rest := unfinished(survivors); len(rest) > 0 && c.Apply {
		return c.finish(e, begun, rest)
	}
	if i := slices.IndexFunc(survivors, func(s survivor) bool { return s.led }); i >= 0 {
		return fmt.Errorf("%s has a leader, so there is nothing to recover", survivors[i].Asked)
	}
	r, err := planRecovery(survivors)
	if err != nil {
		return err
	}
	if c.JSON {
		return writeJSON(e.out, r)
	}
	var w bytes.Buffer
	r.write(&w)
	cannot := cannotApply(survivors)
	switch {
	case c.Apply && cannot != nil:
		return fmt.Errorf("%w; without --apply this prints the steps to take by hand", cannot)
	case cannot != nil:
		r.writeSteps(&w)
	case !c.Apply:
		w.WriteString("Nothing has been changed. To recover, run this again with --apply.\n")
	}
	if err := e.show(&w); err != nil || !c.Apply {
		return err
	}
	order := operator.Recovery{Keep: r.Keep, Index: survivors[0].Standing.LastIndex, Join: survivors[0].own.Join}
	for _, s := range survivors {
		order.From = cmp.Or(order.From, s.Standing.Identity)
	}
	order.Identity = metadata.Recovered(order.From)
	return c.apply(e, order, survivors, fmt.Sprintf("%s will become the cluster, and the data of the others will be set aside.", escape(string(r.Keep))))
}

func cannotApply(survivors []survivor) error {
	for _, s := range survivors {
		if s.ownErr != nil {
			return fmt.Errorf("%s cannot recover by itself: %w", s.Asked, s.ownErr)
		}
	}
	return nil
}

// unfinished returns a recovery that has made a new cluster, and the servers that are still of the old one.
func unfinished(survivors []survivor) (begun operator.Recovery, rest []survivor) {
	for _, s := range survivors {
		if s.own.Last == nil || s.own.Last.Identity != s.Standing.Identity {
			continue
		}
		begun = *s.own.Last
		rest = slices.DeleteFunc(slices.Clone(survivors), func(s survivor) bool { return s.Standing.Identity != begun.From })
		if len(rest) > 0 && !slices.ContainsFunc(rest, func(s survivor) bool { return s.led || s.ID == begun.Keep }) {
			return begun, rest
		}
	}
	return begun, nil
}

func (c recoverCommand) finish(e *env, begun operator.Recovery, rest []survivor) error {
	if err := cannotApply(rest); err != nil {
		return err
	}
	rows := [][]string{{"ID", "ASKED", "LAST ENTRY"}}
	for _, s := range rest {
		rows = append(rows, []string{string(s.ID), s.Asked, lastEntry(s.Standing)})
	}
	var w bytes.Buffer
	writeSection(&w, fmt.Sprintf("The cluster has been recovered from %s, up to index %d. These are still of the old one", begun.Keep, begun.Index), rows)
	if err := e.show(&w); err != nil {
		return err
	}
	return c.apply(e, begun, rest, "Their data will be set aside, and they will join the recovered cluster.")
}

// apply tells the servers in order. The one to keep must be the first: until it has its order, the old cluster may yet
// get its quorum back, and would then need the others.
func (c recoverCommand) apply(e *env, order operator.Recovery, servers []survivor, warning string) error {
	if err := c.ask(e, warning); err != nil {
		return err
	}
	for _, s := range servers {
		if err := s.client.Recover(e.ctx, order, s.ID, s.Standing.LastIndex); err != nil {
			return fmt.Errorf("%w; start any server that has stopped, and run this again", err)
		}
		if err := e.say("%s has noted what to do, and stops", s.ID); err != nil {
			return err
		}
	}
	return e.say("Start each server that has stopped again, unless a supervisor does. That finishes the recovery.")
}

func askSurvivor(e *env, r remote, address string) (survivor, error) {
	r.Addr = address
	client, err := r.client()
	if err != nil {
		return survivor{}, err
	}
	s := survivor{Asked: address, client: client}
	switch status, err := client.Status(e.ctx); {
	case err != nil:
		return s, fmt.Errorf("%w; it may have the most recent log, so start it, or leave it out if it is lost for good", err)
	case status.Notice == "":
		s.led, s.Standing.Identity = true, status.State.Identity
	case status.ID == "" && status.Standing.Reason != "":
		return s, fmt.Errorf("%s does not tell its ID; its program must set operator.Options.ID", address)
	default:
		s.ID, s.Standing, s.members, s.led = status.ID, *status.Standing, status.Members, status.Standing.Reason == ""
	}
	s.own, s.ownErr = client.Survivor(e.ctx)
	return s, nil
}

// byLog puts first the log that raft would elect, which has every committed entry that any of them has.
func byLog(a, b survivor) int {
	votes := func(s survivor) int {
		return slices.Index([]autopilot.Suffrage{autopilot.Voter, autopilot.NonVoter, autopilot.NonMember}, s.suffrage())
	}
	return cmp.Or(byLastEntry(a, b), cmp.Compare(votes(a), votes(b)), cmp.Compare(a.ID, b.ID))
}

func byLastEntry(a, b survivor) int {
	return cmp.Or(cmp.Compare(b.Standing.LastTerm, a.Standing.LastTerm), cmp.Compare(b.Standing.LastIndex, a.Standing.LastIndex))
}

func planRecovery(survivors []survivor) (recovery, error) {
	slices.SortFunc(survivors, byLog)
	byID, err := oneCluster(survivors)
	if err != nil {
		return recovery{}, err
	}
	keep := survivors[0]
	r := recovery{Survivors: survivors, Keep: keep.ID, Wipe: []raft.ServerID{}, Lost: []raft.ServerID{}}
	for _, s := range survivors {
		if i := slices.IndexFunc(s.members, func(m operator.Member) bool { return m.ID == keep.ID }); i >= 0 && r.Peers == nil {
			r.Peers = []peer{{keep.ID, s.members[i].Address}}
		}
		if s.ID != keep.ID {
			r.Wipe = append(r.Wipe, s.ID)
		}
	}
	switch {
	case keep.Standing.LastIndex == 0:
		return r, errors.New("no server here has a log, so there is nothing to recover; restore a backup")
	case keep.Standing.LastTerm == 0:
		return r, fmt.Errorf("%s does not tell the term of its last entry; its program must give the autopilot a Raft that has Stats", keep.Asked)
	case r.Peers == nil:
		return r, fmt.Errorf("%s has the most recent log, and no server here has it as a member; if it was removed, leave it out", keep.ID)
	}

	// The most recent log has the most recent configuration too.
	var voters, present, sound, unasked []raft.ServerID
	for _, m := range keep.members {
		s, here := byID[m.ID]
		if !here {
			r.Lost = append(r.Lost, m.ID)
		}
		if m.Suffrage != autopilot.Voter {
			continue
		}
		voters = append(voters, m.ID)
		switch {
		case here && !s.Standing.Empty:
			sound = append(sound, m.ID)
			fallthrough
		case here:
			present = append(present, m.ID)
		case slices.ContainsFunc(survivors, func(s survivor) bool { return s.mayReach(m.ID) }):
			unasked = append(unasked, m.ID)
		}
	}
	majority := quorum.Majority(len(voters))
	switch {
	case slices.ContainsFunc(survivors, func(s survivor) bool { return s.electable(byID) }),
		len(present) == len(voters) && len(sound) == 0 && keep.Standing.LastTerm == 1: // a new cluster
		return r, fmt.Errorf("a majority is there: %s, of %d voters. They will elect a leader and lose nothing once they reach each other; "+
			"autopilot status on each shows whom it cannot reach", quorum.List(present), len(voters))
	case len(unasked) > 0:
		return r, fmt.Errorf("%s may be there: not every survivor finds it unreachable. Give its address too or, if it has only just gone, "+
			"ask again in ten seconds", quorum.List(unasked))
	}
	r.MayLoseWrites = len(voters)-len(sound) >= majority
	return r, nil
}

// electable reports whether a majority would vote for s. A server that started empty does not count, and raft
// refuses a candidate that is behind, or that it does not know as a voter.
func (s survivor) electable(byID map[raft.ServerID]survivor) bool {
	votes := 0
	for _, m := range s.members {
		voter, here := byID[m.ID]
		if here && m.Suffrage == autopilot.Voter && !voter.Standing.Empty && byLastEntry(s, voter) <= 0 && suffrageIn(voter.members, s.ID) == autopilot.Voter {
			votes++
		}
	}
	return !s.Standing.Empty && s.suffrage() == autopilot.Voter && votes >= quorum.Majority(countVoters(s.members))
}

// mayReach reports whether s asks a voter for its vote, and has not failed to reach it.
func (s survivor) mayReach(id raft.ServerID) bool {
	return s.suffrage() == autopilot.Voter && suffrageIn(s.members, id) == autopilot.Voter && !slices.Contains(s.Standing.Unreachable, id)
}

func oneCluster(survivors []survivor) (map[raft.ServerID]survivor, error) {
	byID := map[raft.ServerID]survivor{}
	var named survivor
	for _, s := range survivors {
		switch identity := s.Standing.Identity; {
		case identity != "" && named.ID == "":
			named = s
		case identity != "" && identity != named.Standing.Identity:
			return nil, fmt.Errorf("%s is of the cluster %s, and %s of %s, so their logs cannot be compared; name the servers of one",
				named.Asked, named.Standing.Identity, s.Asked, identity)
		}
		if other, twice := byID[s.ID]; twice {
			return nil, fmt.Errorf("%s and %s are both the server %s; name each once, by its own address", other.Asked, s.Asked, s.ID)
		}
		byID[s.ID] = s
	}
	return byID, nil
}

func (r recovery) write(w *bytes.Buffer) {
	rows := [][]string{{"ID", "ASKED", "ROLE", "TERM", "LAST ENTRY"}}
	for _, s := range r.Survivors {
		entry := lastEntry(s.Standing)
		if s.Standing.Empty {
			entry += "; it started empty"
		}
		rows = append(rows, []string{string(s.ID), s.Asked, string(s.suffrage()), fmt.Sprint(s.Standing.Term), entry})
	}
	writeSection(w, "Survivors", rows)
	fmt.Fprintf(w, "Keep %s: no survivor has a more recent log.\n\n", escape(string(r.Keep)))

	last := r.Survivors[0].Standing.LastIndex
	risk := "No acknowledged write: the voters that are lost or empty are no majority."
	if r.MayLoseWrites {
		risk = fmt.Sprintf("Any write that was acknowledged and is not among the first %d entries of %s, as the lost or empty voters could commit without it.", last, r.Keep)
	}
	risks := [][]string{{risk}, {fmt.Sprintf("Entries up to %d that were never acknowledged take effect.", last)}}
	if len(r.Lost) > 0 {
		risks = append(risks, []string{fmt.Sprintf("Not asked, and taken for lost: %s. If any can be started, do that and ask again.", quorum.List(r.Lost))})
	}
	writeSection(w, "What may be lost", risks)
}

// writeSteps is for servers that cannot recover by themselves.
func (r recovery) writeSteps(w *bytes.Buffer) {
	peers, _ := json.Marshal(r.Peers) // strings
	others := "any new servers"
	if len(r.Wipe) > 0 {
		others = quorum.List(r.Wipe) + " and " + others
	}
	steps := [][]string{
		{"1.", fmt.Sprintf("Stop %s, and copy the data. Keep every other server down.", quorum.List(append([]raft.ServerID{r.Keep}, r.Wipe...)))},
		{"2.", fmt.Sprintf("Make %s, and no other server, a cluster of one.", r.Keep)},
		{"", "If the program runs package node or is kv, put this peers.json into its data folder:"},
		{"", string(peers)},
		{"", "Any other program must call raft.RecoverCluster with that one server, and then Monitor.Recovered."},
		{"", `The runbook has the code, under "Recovering by hand".`},
		{"3.", fmt.Sprintf("Take the lost servers off any fixed list, and start %s. It leads, and the cluster has a new identity.", r.Keep)},
		{"4.", fmt.Sprintf("Start %s with empty data and without bootstrapping, and have them join %s.", others, r.Keep)},
	}
	writeSection(w, "Nothing has been changed. The steps", steps)
}

func countVoters(members []operator.Member) (n int) {
	for _, m := range members {
		if m.Suffrage == autopilot.Voter {
			n++
		}
	}
	return n
}

func lastEntry(s autopilot.Standing) string {
	return fmt.Sprintf("%d, of term %d", s.LastIndex, s.LastTerm)
}

func suffrageIn(members []operator.Member, id raft.ServerID) autopilot.Suffrage {
	if i := slices.IndexFunc(members, func(m operator.Member) bool { return m.ID == id }); i >= 0 {
		return members[i].Suffrage
	}
	return autopilot.NonMember
}
