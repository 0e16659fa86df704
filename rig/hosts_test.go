package rig_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// A second link, 198.51.100.0/24, joins the hosts beside the bridge. Both have a
// container bridge with one address, and each an address that the other cannot reach.
const severalInterfaces = `
	if [ $HOST = 0 ]; then ip link add eth1 type veth peer eth1 netns host1; fi
	until ip link set eth1 up 2>/dev/null; do sleep 0.05; done
	ip address add 198.51.100.$((HOST + 1))/24 dev eth1
	for name in docker0 private0; do ip link add $name up type veth peer peer-$name; ip link set peer-$name up; done
	ip address add 172.17.0.1/16 dev docker0
	ip address add 203.0.113.$((HOST + 1))/24 dev private0
	until [ $(ip -brief link | grep -c ' UP ') = 6 ]; do sleep 0.05; done
	sent() { ip -json -statistics link show $1 | grep -oP '"tx":\{"bytes":\K\d+'; }
`

const asRank = `export RANK=$HOST WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 DOORBELL_TOKEN=test;`

const afxdp = `export DOORBELL_BACKEND=afxdp DOORBELL_DEVICE=eth0 DOORBELL_XDP_MODE=`

// Each host has a trace as text, and the first has a second, as a file. The first job is on IPv4, and the second on IPv6.
const traced = `
	trap 'echo "failed: $BASH_COMMAND"' ERR
	cd $TMPDIR
	trace() { hwprobe trace --device ETH0 ${2-} >$1 2>said-$1 & traces+=($!); until grep -qs Tracing said-$1; do sleep 0.05; done; }
	trace text$HOST
	[ $HOST = 1 ] || trace nothing --write=trace
	brief() { hwprobe bench --device-atomics --time 2ms --case tag-lat/1,fadd-lat,get-lat/2050,event-lat/2051,queue-lat/3000; }
	seen() { for what in '192.0.2.2 > 192.0.2.1 send qp 0xdb' '2001:db8::1 > 2001:db8::2 fetch-add' atomic-ack write-last data-last; do grep -q "$what" $1 || return 1; done; }
	for round in {1..10}; do # since a trace may find a brief job late
		brief; DOORBELL_XDP_ADDRESS=2001:db8::$((HOST + 1)) brief
		if [ $HOST = 0 ]; then if seen text0 && seen text1; then touch enough$round; fi; touch judged$round; fi
		until [ -e judged$round ]; do sleep 0.05; done
		[ ! -e enough$round ] || break
	done
	kill -INT ${traces[@]}; wait ${traces[@]}
	if [ $HOST = 0 ]; then
		hwprobe trace --read trace >read 2>/dev/null
		untimed() { cut -d' ' -f2- $1 | sort; }
		[ $(comm -12 <(untimed read) <(untimed text0) | wc -l) -gt 10 ]
		tshark -r trace -o udp.ignore_ipv6_zero_checksum:TRUE -T fields -e infiniband.bth.psn -e _ws.malformed -e _ws.expert.severity >theirs
		grep -oP 'psn \K\d+' read | diff - <(tr -d '\t' <theirs)
	fi
	seen text$HOST
	if grep -e MALFORMED -e ICRC text$HOST; then false; fi
	echo traced`

func TestHosts(t *testing.T) {
	testjob.Root(t)
	for _, program := range []string{"nft", "tshark"} {
		if _, err := exec.LookPath(program); err != nil {
			testproc.Skip(t, "it needs %s", program)
		}
	}
	path := testproc.Build(t, "cmd/hwprobe") + ":" + testjob.Must(os.Getwd())
	for _, c := range []onHosts{
		{name: "shm within hosts and tcp between", flags: "-hosts 3 -n 2", script: "hwprobe check --json", want: `"ranks":6,"backends":["shm","tcp"]`},
		{name: "loss", flags: "-loss 3", want: "All is right", script: asRank + `hwprobe check
			hosts on bridge nft list table bridge loss | grep -q 'packets [1-9].* drop'`},
		{name: "IPv6 alone", want: "over tcp", script: asRank + `ip -4 address flush dev eth0; MASTER_ADDR=2001:db8::1 hwprobe check`},
		{name: "several interfaces, and the first is cut", want: "over tcp", script: asRank + severalInterfaces + `
			hosts cut; MASTER_ADDR=198.51.100.1 hwprobe check`},
		{name: "a named interface carries the data", want: "over tcp", script: asRank + severalInterfaces + `
			DOORBELL_TCP_PORTS=41000-41020 hwprobe check --device ETH1
			[ $(sent eth1) -gt 10000000 ] && [ $(sent eth0) -lt 1000000 ]`},
		{name: "a named interface that does not reach", fails: true, want: "none of its addresses [203.0.113.", script: asRank + severalInterfaces + `
			hwprobe check --device private0`},
		{name: "afxdp, native, 2 hosts", flags: "-n 1", script: afxdp + "native; hwprobe check", want: "2 ranks over afxdp"},
		{name: "afxdp, generic, 2 hosts", flags: "-n 1", script: afxdp + "generic; hwprobe check", want: "2 ranks over afxdp"},
		{name: "afxdp, native, 4 hosts", flags: "-n 1 -hosts 4", script: afxdp + "native; hwprobe check", want: "4 ranks over afxdp"},
		{name: "afxdp, generic, 4 hosts", flags: "-n 1 -hosts 4", script: afxdp + "generic; hwprobe check", want: "4 ranks over afxdp"},
		{name: "afxdp with the rights that it asks for", flags: "-n 1", want: "over afxdp", script: afxdp + `native
			poor() { setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps "$1" --ambient-caps "$1" hwprobe check 2>&1; }
			ulimit -l 64
			(poor +net_raw || true) | grep 'setcap cap_net_admin,cap_net_raw,cap_bpf,cap_perfmon,cap_ipc_lock+ep'
			(poor +net_admin,+net_raw,+bpf,+perfmon || true) | grep 'raise ulimit -l, or use fewer queues: ethtool -L eth0'
			poor +net_admin,+net_raw,+bpf,+perfmon,+ipc_lock`},
		{name: "afxdp on two interfaces of one host", flags: "-hosts 1 -n 2", want: "2 ranks over afxdp", script: afxdp + `native
			if [ $RANK = 1 ]; then
				hosts on bridge ip link add port9 up master bridge0 type veth peer eth1 netns host0
				ip link set eth1 up; ip address add 192.0.2.9/24 dev eth1
				until ip -brief link show eth1 | grep -q ' UP '; do sleep 0.05; done
			fi
			hwprobe check --device eth$RANK`},
		{name: "afxdp is traced", flags: "-pair -n 1", want: "traced", script: afxdp + "native" + traced},
		{name: "a partition", fails: true, want: "peer lost", script: asRank + `
			if [ $HOST = 1 ]; then (sleep 1; hosts cut) & fi
			DOORBELL_PEER_TIMEOUT=2s hwprobe bench --case queue-lat --time 60s`},
		{name: "a partition that heals", want: "queue-lat/8", script: asRank + `
			if [ $HOST = 1 ]; then (sleep 0.3; hosts cut; sleep 0.5; hosts heal) & fi
			hwprobe bench --case queue-lat --time 2s`},
	} {
		c.run(t, path)
	}
}

// onHosts is a script for rig/hosts, and what it must print.
type onHosts struct {
	name, flags, script, want string
	fails                     bool
}

func (c onHosts) run(t *testing.T, path string) {
	t.Run(c.name, func(t *testing.T) {
		t.Parallel()
		rig := []string{"PATH=" + path + ":" + os.Getenv("PATH"), "TMPDIR=" + t.TempDir(), "timeout", "-s", "KILL", "100", "./hosts"}
		out, err := exec.Command("env", append(rig, append(strings.Fields(c.flags), "bash", "-ec", c.script)...)...).CombinedOutput()
		if (err != nil) != c.fails || !strings.Contains(string(out), c.want) {
			t.Errorf("%v\n%s", err, out)
		}
	})
}
