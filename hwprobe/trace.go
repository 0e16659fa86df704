package hwprobe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell/hal/afxdp"
	"github.com/doorbell/doorbell/hwprobe/rocelayer"
	"github.com/doorbell/doorbell/internal/roce"
)

type traceFlags struct {
	device, read, write string
	count               uint
	json                bool
}

func traceCommand() *cobra.Command {
	var flags traceFlags
	cmd := &cobra.Command{
		Use:   "trace",
		Short: "Show the packets of the afxdp backend, or of a capture",
		Long: "Show the packets that the afxdp backend sends and receives on an interface,\n" +
			"which tcpdump cannot see. That needs root. It waits for a process to use the\ninterface, and runs until it is interrupted.",
		Example: "  hwprobe trace --device eth0\n  hwprobe trace --device eth0 --write job.pcapng\n  hwprobe trace --read job.pcapng",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.run(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	cmd.Flags().StringVar(&flags.device, "device", "", "trace this interface")
	cmd.Flags().StringVarP(&flags.read, "read", "r", "", "read this pcap or pcapng file, gzipped or not, or -")
	cmd.Flags().StringVarP(&flags.write, "write", "w", "", "write pcapng to this new file, or -")
	cmd.Flags().UintVarP(&flags.count, "count", "c", 0, "stop after this many packets")
	cmd.Flags().BoolVar(&flags.json, "json", false, "print JSON")
	complete(cmd, "device", new(inspectFlags).deviceNames)
	cmd.MarkFlagsMutuallyExclusive("write", "json")
	cmd.MarkFlagsOneRequired("device", "read")
	cmd.MarkFlagsMutuallyExclusive("device", "read")
	cmd.MarkFlagsMutuallyExclusive("write", "read")
	return cmd
}

var errEnough = errors.New("enough packets")

func (f *traceFlags) run(ctx context.Context, in io.Reader, out, messages io.Writer) (err error) {
	var shown, other uint
	var missed int
	var file *captureWriter
	s := screenOf(out)
	take := func(frame captured) (err error) {
		if missed += frame.Missed; len(frame.Data) == 0 && f.read == "" {
			return nil
		} else if file != nil {
			err = file.add(frame.Frame)
		} else if p := describeFrame(frame); p == nil {
			other++
			return nil
		} else if f.json {
			err = printJSON(out, p)
		} else {
			s.record(p.fields())
			err = s.err
		}
		if shown++; err == nil && shown == f.count {
			return errEnough
		}
		return err
	}
	if f.read != "" {
		err = readCapture(f.read, in, take)
	} else if err = cmp.Or(mustExist(f.device), afxdp.CanTrace(f.device)); err == nil {
		if f.write != "" {
			if file, err = createCapture(f.write, f.device, out); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, file.close()) }()
		}
		ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
		defer stop()
		fmt.Fprintf(messages, "Tracing %s.\n", printable(f.device))
		err = afxdp.Trace(ctx, f.device, func(frame afxdp.Frame) error { return take(captured{frame, layers.LinkTypeEthernet, 0}) })
	}
	if err != nil && !errors.Is(err, errEnough) && !errors.Is(err, context.Canceled) {
		return err
	}
	fmt.Fprintf(messages, "%s; %d missed; %d not RoCEv2.\n", english.Plural(int(shown), "packet", ""), missed, other)
	return nil
}

// tracedPacket is the JSON of one. A malformed one has no headers.
type tracedPacket struct {
	Time    time.Time `json:"time"`
	From    string    `json:"from"`
	To      string    `json:"to"`
	VLAN    *uint16   `json:"vlan"`
	Opcode  *string   `json:"opcode"`
	QP      *uint32   `json:"qp"`
	PSN     *uint32   `json:"psn"`
	Summary string    `json:"summary"`
	Fault   *string   `json:"fault"`
	Missed  int       `json:"missed"`

	headers []string // the parts of Summary
}

// fields returns the parts of its line. Those that it lacks are empty.
func (p *tracedPacket) fields() []string {
	return slices.Concat([]string{p.Time.Format("15:04:05.000000"), p.From, "> " + p.To, text("vlan %d", p.VLAN)},
		p.headers, []string{text("%s", p.Fault), text("(after %d missed)", known(p.Missed))})
}

// describeFrame returns nil if the frame is not for RoCEv2's port.
func describeFrame(f captured) *tracedPacket {
	// A capture that kept only the start of each frame still has the headers.
	data := append(f.Data[:len(f.Data):len(f.Data)], make([]byte, min(f.cut, 1<<16))...)
	packet := gopacket.NewPacket(data, f.link, gopacket.NoCopy)
	udp, _ := packet.TransportLayer().(*layers.UDP)
	if udp == nil || udp.DstPort != roce.Port || packet.NetworkLayer() == nil {
		return nil
	}
	from, to := packet.NetworkLayer().NetworkFlow().Endpoints()
	p := &tracedPacket{Time: f.Time, From: from.String(), To: to.String(), Missed: f.Missed}
	if tag, ok := packet.Layer(layers.LayerTypeDot1Q).(*layers.Dot1Q); ok {
		p.VLAN = &tag.VLANIdentifier
	}
	r, ok := packet.Layer(rocelayer.LayerType).(*rocelayer.RoCE)
	if !ok {
		p.Fault = new("MALFORMED")
		return p
	}
	p.headers = roce.Describe(&r.Packet)
	p.Opcode, p.QP, p.PSN, p.Summary = new(r.Opcode.String()), &r.QP, &r.PSN, strings.Join(p.headers, " ")
	if _, err := new(roce.Checker).Unwrap(data, new(roce.Packet)); f.cut > 0 {
		p.Fault = new("(cut short)")
	} else if f.link == layers.LinkTypeEthernet && errors.Is(err, roce.ErrICRC) {
		p.Fault = new("WRONG ICRC")
	}
	return p
}
