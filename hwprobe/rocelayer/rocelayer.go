// Package rocelayer is RoCEv2's reliable connection as a layer of gopacket. Importing
// it has gopacket decode UDP port 4791 so.
package rocelayer

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/doorbell/doorbell/internal/roce"
)

// LayerType is that of RoCE.
var LayerType = gopacket.RegisterLayerType(roce.Port, gopacket.LayerTypeMetadata{Name: "RoCE", Decoder: gopacket.DecodeFunc(decode)})

func init() { layers.RegisterUDPPortLayerType(roce.Port, LayerType) }

// Packet is the fields of the headers: Opcode, AckReq, PKey, QP and PSN, and as far as the opcode has them
// Addr, RKey, Length, Imm, Operand, Compare, Syndrome and MSN. An atomic's result is in Operand.
type Packet = roce.Packet

// RoCE is a packet. Of other transports than the reliable connection, only the base header is decoded.
type RoCE struct {
	Packet
	ICRC    uint32 // as it came; it covers the IP header too, so this layer cannot check it
	headers []byte
}

// LayerType implements gopacket.Layer.
func (*RoCE) LayerType() gopacket.LayerType { return LayerType }

// LayerContents returns the headers.
func (r *RoCE) LayerContents() []byte { return r.headers }

// LayerPayload returns the payload, without its padding.
func (r *RoCE) LayerPayload() []byte { return r.Payload }

// CanDecode implements gopacket.DecodingLayer.
func (*RoCE) CanDecode() gopacket.LayerClass { return LayerType }

// NextLayerType implements gopacket.DecodingLayer.
func (*RoCE) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

// DecodeFromBytes implements gopacket.DecodingLayer.
func (r *RoCE) DecodeFromBytes(data []byte, _ gopacket.DecodeFeedback) error {
	end := max(0, len(data)-roce.ICRCSize)
	if err := r.Decode(data[:end]); err != nil {
		return fmt.Errorf("RoCE packet: %w", err)
	}
	r.ICRC, r.headers = binary.LittleEndian.Uint32(data[end:]), data[:r.Opcode.HeaderSize()]
	return nil
}

func decode(data []byte, builder gopacket.PacketBuilder) error {
	r := new(RoCE)
	if err := r.DecodeFromBytes(data, builder); err != nil {
		return err
	}
	builder.AddLayer(r)
	return builder.NextDecoder(r.NextLayerType())
}

// String describes the packet in one line, without the payload's bytes.
func (r *RoCE) String() string { return strings.Join(roce.Describe(&r.Packet), " ") }
