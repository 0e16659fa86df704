package roce

import "fmt"

// Describe returns the opcode of p and then each field that it has, with its name, for people to read.
func Describe(p *Packet) []string {
	fields := []string{p.Opcode.String()}
	add := func(there bool, format string, value any) {
		if there {
			fields = append(fields, fmt.Sprintf(format, value))
		}
	}
	add(true, "qp %#06x", p.QP)
	add(true, "psn %d", p.PSN)
	add(p.Opcode.Is(hasRange|hasOperands), "addr %#x", p.Addr)
	add(p.Opcode.Is(hasRange|hasOperands), "rkey %#x", p.RKey)
	add(p.Opcode.Is(hasRange), "length %d", p.Length)
	add(p.Opcode.Is(hasOperands), "operand %#x", p.Operand)
	add(p.Opcode == opCompareSwap, "compare %#x", p.Compare)
	add(p.Opcode.Is(hasResult), "result %#x", p.Operand)
	add(p.Opcode.Is(hasImm), "imm %#x", p.Imm)
	add(!p.Syndrome.OK(), "NAK: %v", p.Syndrome)
	add(len(p.Payload) > 0, "payload %d", len(p.Payload))
	add(p.AckReq, "%s", "ack-request")
	return fields
}
