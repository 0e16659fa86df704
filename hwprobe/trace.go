package hwprobe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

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
}

func traceCommand() *cobra.Command {
	var flags traceFlags
	cmd := &cobra.Command{
		Use:   "trace",
		Short: "Show the packets of the afxdp backend, or the RoCEv2 packets in a capture",
		Long: "Show the packets that the afxdp backend sends and receives on an interface, which tcpdump cannot see.\n" +
			"That needs root. It waits for a process to use the interface, and runs until it is interrupted.",
		Example: "  hwprobe trace --device eth0\n  hwprobe trace --device eth0 --write job.pcapng\n  hwprobe trace --read job.pcapng",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.run(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	cmd.Flags().StringVar(&flags.device, "device", "", "trace this interface")
	cmd.Flags().StringVarP(&flags.read, "read", "r", "", "read this pcap or pcapng file, which may be gzipped; - is the input")
	cmd.Flags().StringVarP(&flags.write, "write", "w", "", "write pcapng to this new file in place of text; - is the output")
	cmd.Flags().UintVarP(&flags.count, "count", "c", 0, "stop after this many packets")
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
	take := func(frame captured) (err error) {
		if missed += frame.Missed; len(frame.Data) == 0 && f.read == "" {
			return nil
		} else if file != nil {
			err = file.add(frame.Frame)
		} else if line := describeFrame(frame); line != "" {
			_, err = fmt.Fprintln(out, line)
		} else {
			other++
			return nil
		}
		if shown++; err == nil && shown == f.count {
			return errEnough
		}
		return err
	}
	if f.read != "" {
		err = readCapture(f.read, in, take)
	} else if err = afxdp.CanTrace(f.device); err == nil {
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
	fmt.Fprintf(messages, "%d packets; %d missed; %d not RoCEv2.\n", shown, missed, other)
	return nil
}

// describeFrame returns a line of text, or "" if the frame is not for RoCEv2's port.
func describeFrame(f captured) string {
	// A capture that kept only the start of each frame still has the headers.
	data := append(f.Data[:len(f.Data):len(f.Data)], make([]byte, min(f.cut, 1<<16))...)
	packet := gopacket.NewPacket(data, f.link, gopacket.NoCopy)
	udp, _ := packet.TransportLayer().(*layers.UDP)
	if udp == nil || udp.DstPort != roce.Port || packet.NetworkLayer() == nil {
		return ""
	}
	from, to := packet.NetworkLayer().NetworkFlow().Endpoints()
	line := fmt.Sprintf("%s %v > %v ", f.Time.Format("15:04:05.000000"), from, to)
	if tag, ok := packet.Layer(layers.LayerTypeDot1Q).(*layers.Dot1Q); ok {
		line += fmt.Sprintf("vlan %d ", tag.VLANIdentifier)
	}
	r, ok := packet.Layer(rocelayer.LayerType).(*rocelayer.RoCE)
	if !ok {
		return line + "MALFORMED"
	}
	line += r.String()
	if _, err := new(roce.Checker).Unwrap(data, new(roce.Packet)); f.cut > 0 {
		line += " (cut short)"
	} else if f.link == layers.LinkTypeEthernet && errors.Is(err, roce.ErrICRC) {
		line += " WRONG ICRC"
	}
	if f.Missed > 0 {
		line += fmt.Sprintf(" (after %d missed)", f.Missed)
	}
	return line
}
