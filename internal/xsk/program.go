package xsk

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/roce"
)

const (
	// QPPrefix is the top byte of the queue pair numbers that the program takes. The kernel's
	// soft-RoCE numbers its own from 16, so both can serve one interface.
	QPPrefix = 0xdb

	programName  = "doorbell"
	maxAddresses = 256
	maxQueues    = 4096
)

// program is the XDP program of one interface.
type program struct {
	sockets, addresses *ebpf.Map
	code               *ebpf.Program
	link               link.Link // nothing pins it, so it goes with the process
}

// instructions take RoCEv2 packets for one of the addresses and a queue pair with QPPrefix,
// with or without a VLAN tag, and pass all else to the kernel.
func (p *program) instructions() asm.Instructions {
	const (
		context, at, end, scratch = asm.R6, asm.R2, asm.R3, asm.R4
		data, dataEnd, queue      = 0, 4, 16 // in struct xdp_md
		pass                      = 2        // XDP_PASS
		key                       = -16      // on the stack: the destination, as an IPv6 address
		headers                   = roce.UDPSize + roce.BaseSize
	)
	swapped := func(n int32) int32 { return n>>8 | n&0xff<<8 } // as a little-endian load sees it
	have := func(n int32) asm.Instructions {
		return asm.Instructions{asm.Mov.Reg(scratch, at), asm.Add.Imm(scratch, n), asm.JGT.Reg(scratch, end, "pass")}
	}
	unless := func(offset int16, size asm.Size, value int32, label string) asm.Instructions {
		return asm.Instructions{asm.LoadMem(scratch, at, offset, size), asm.JNE.Imm(scratch, value, label)}
	}
	keep := func(offset, to int16, size asm.Size) asm.Instructions {
		return asm.Instructions{asm.LoadMem(scratch, at, offset, size), asm.StoreMem(asm.RFP, key+to, scratch, size)}
	}
	var all asm.Instructions
	block := func(label string, parts ...asm.Instructions) {
		parts[0][0] = parts[0][0].WithSymbol(label)
		for _, part := range parts {
			all = append(all, part...)
		}
	}
	block(programName, asm.Instructions{asm.Mov.Reg(context, asm.R1), asm.LoadMem(at, context, data, asm.Word), asm.LoadMem(end, context, dataEnd, asm.Word)},
		have(roce.EthernetSize), asm.Instructions{asm.Add.Imm(at, roce.EthernetSize)},
		unless(-2, asm.Half, swapped(unix.ETH_P_8021Q), "ipv4"), asm.Instructions{asm.Add.Imm(at, roce.TagSize)})
	block("ipv4", have(roce.IPv4Size+headers), unless(-2, asm.Half, swapped(unix.ETH_P_IP), "ipv6"),
		unless(0, asm.Byte, 0x45, "pass"), unless(9, asm.Byte, unix.IPPROTO_UDP, "pass"),
		asm.Instructions{
			asm.LoadMem(scratch, at, 6, asm.Half), asm.JSet.Imm(scratch, swapped(0x3fff), "pass"), // a fragment
			asm.StoreImm(asm.RFP, key, 0, asm.Word), asm.StoreImm(asm.RFP, key+4, 0, asm.Word), asm.StoreImm(asm.RFP, key+8, -1<<16, asm.Word),
		},
		keep(16, 12, asm.Word), asm.Instructions{asm.Add.Imm(at, roce.IPv4Size), asm.Ja.Label("udp")})
	block("ipv6", have(roce.IPv6Size+headers), unless(-2, asm.Half, swapped(unix.ETH_P_IPV6), "pass"), unless(6, asm.Byte, unix.IPPROTO_UDP, "pass"),
		keep(24, 0, asm.DWord), keep(32, 8, asm.DWord), asm.Instructions{asm.Add.Imm(at, roce.IPv6Size)})
	block("udp", unless(2, asm.Half, swapped(roce.Port), "pass"), unless(roce.UDPSize+roce.QPOffset, asm.Byte, QPPrefix, "pass"),
		asm.Instructions{
			asm.LoadMapPtr(asm.R1, p.addresses.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, key),
			asm.FnMapLookupElem.Call(), asm.JEq.Imm(asm.R0, 0, "pass"),
			asm.LoadMapPtr(asm.R1, p.sockets.FD()), asm.LoadMem(asm.R2, context, queue, asm.Word), asm.Mov.Imm(asm.R3, pass),
			asm.FnRedirectMap.Call(), asm.Return(),
		})
	block("pass", asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()})
	return all
}

// load makes the program. Close it even after an error.
func (p *program) load() (err error) {
	if p.sockets, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: maxQueues}); err != nil {
		return err
	}
	if p.addresses, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Hash, KeySize: 16, ValueSize: 1, MaxEntries: maxAddresses}); err != nil {
		return err
	}
	p.code, err = ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: programName, Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Flags: unix.BPF_F_XDP_HAS_FRAGS, Instructions: p.instructions(), License: "Apache-2.0",
	})
	return err
}

// attach never replaces another program. Without a mode, it sets c's to the one that worked.
func (p *program) attach(c *Config) error {
	try := func(mode link.XDPAttachFlags) (err error) {
		p.link, err = link.AttachXDP(link.XDPOptions{Program: p.code, Interface: c.Index, Flags: mode})
		return err
	}
	var holder error
	err := whileBusy(func() (err error) {
		if c.Mode != Generic {
			err = try(link.XDPDriverMode)
		}
		taken := func() bool { return errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) }
		if c.Mode == Generic || c.Mode == "" && err != nil && !taken() {
			if err = try(link.XDPGenericMode); err == nil {
				c.Mode = Generic
			}
		}
		if holder = nil; !taken() {
			return err
		}
		if holder = holderOf(c.Index); errors.Is(holder, ErrOtherProcess) {
			return unix.EBUSY // it may be dying
		}
		return holder
	})
	if holder != nil {
		return holder
	} else if err != nil {
		return fmt.Errorf("%w: %w", ErrAttach, err)
	}
	return nil
}

// holderOf says whose program an interface has. Its name needs CAP_SYS_ADMIN.
func holderOf(index int) error {
	l, err := netlink.LinkByIndex(index)
	if err != nil || l.Attrs().Xdp == nil || !l.Attrs().Xdp.Attached {
		return ErrOtherProcess // which has just gone
	}
	id := l.Attrs().Xdp.ProgId
	if code, err := ebpf.NewProgramFromID(ebpf.ProgramID(id)); errors.Is(err, unix.ENOENT) {
		return ErrOtherProcess
	} else if err == nil {
		defer code.Close()
		if info, err := code.Info(); err == nil && info.Name != programName {
			return fmt.Errorf("%w: %q, with the id %d", ErrOtherProgram, info.Name, id)
		}
	}
	return fmt.Errorf("%w, or another XDP program does; its id is %d", ErrOtherProcess, id)
}

// Accept has the program take the packets for an address too.
func (n *NIC) Accept(address netip.Addr) error {
	return n.program.addresses.Put(address.As16(), uint8(0))
}

func (p *program) close() (err error) {
	if p.link != nil {
		err = p.link.Close()
	}
	return errors.Join(err, p.code.Close(), p.addresses.Close(), p.sockets.Close())
}
