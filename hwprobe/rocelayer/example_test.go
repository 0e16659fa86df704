package rocelayer_test

import (
	"encoding/hex"
	"fmt"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/doorbell/doorbell/hwprobe/rocelayer"
)

func Example() {
	datagram, _ := hex.DecodeString("c00012b7002c0000" + "0a20ffff0000001180000007" + "00000000000010000000abcd00000002" + "68690000" + "00000000")
	packet := gopacket.NewPacket(datagram, layers.LayerTypeUDP, gopacket.Default)
	if r, ok := packet.Layer(rocelayer.LayerType).(*rocelayer.RoCE); ok {
		fmt.Printf("%v: %s\n", r, r.Payload)
	}
	// Output: write qp 0x000011 psn 7 addr 0x1000 rkey 0xabcd length 2 payload 2 ack-request: hi
}
