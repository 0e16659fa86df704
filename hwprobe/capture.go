package hwprobe

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/doorbell/doorbell/hal/afxdp"
)

// captured is a frame, live or from a file.
type captured struct {
	afxdp.Frame
	link layers.LinkType
	cut  int // bytes at its end that were not kept
}

// captureWriter writes pcapng, a whole block at a time, so that a reader can follow it.
type captureWriter struct {
	*pcapgo.NgWriter
	close func() error
}

// createCapture replaces no file. It lets nobody else read this one, which holds payloads and keys.
func createCapture(path, device string, out io.Writer) (w *captureWriter, err error) {
	w = &captureWriter{close: func() error { return nil }}
	if path != "-" {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return nil, err
		}
		out, w.close = file, file.Close
	}
	w.NgWriter, err = pcapgo.NewNgWriterInterface(out, pcapgo.NgInterface{Name: device, LinkType: layers.LinkTypeEthernet, TimestampResolution: 9},
		pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "hwprobe"}})
	if err == nil {
		err = w.Flush()
	}
	if err != nil {
		return nil, errors.Join(err, w.close())
	}
	return w, nil
}

func (w *captureWriter) add(f afxdp.Frame) error {
	options := pcapgo.NgPacketOptions{Flags: &pcapgo.NgEpbFlags{Direction: pcapgo.NgEpbFlagDirectionInbound}}
	if f.Sent {
		options.Flags.Direction = pcapgo.NgEpbFlagDirectionOutbound
	}
	if f.Missed > 0 {
		options.DropCount = new(uint64(f.Missed))
	}
	return errors.Join(w.WritePacketWithOptions(gopacket.CaptureInfo{Timestamp: f.Time, CaptureLength: len(f.Data), Length: len(f.Data)}, f.Data, options), w.Flush())
}

// readCapture calls each for the frames of a file, or of in if the path is "-".
func readCapture(path string, in io.Reader, each func(captured) error) error {
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	next, err := openCapture(bufio.NewReader(in))
	if err != nil {
		return fmt.Errorf("%s is no pcap or pcapng file: %w", path, err)
	}
	for n := 0; ; n++ {
		frame, err := next()
		if errors.Is(err, io.EOF) && frame.cut == 0 && len(frame.Data) == 0 { // the readers say the same after a record's header
			return nil
		} else if err != nil {
			return fmt.Errorf("%s is damaged or cut short after %d frames: %w", path, n, err)
		}
		if err := each(frame); err != nil {
			return err
		}
	}
}

func openCapture(in *bufio.Reader) (next func() (captured, error), err error) {
	if magic, _ := in.Peek(2); bytes.Equal(magic, []byte{0x1f, 0x8b}) {
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, err
		}
		in = bufio.NewReader(unzipped)
	}
	frame := func(data []byte, info gopacket.CaptureInfo, link layers.LinkType) captured {
		return captured{afxdp.Frame{Time: info.Timestamp, Data: data}, link, max(0, info.Length-len(data))}
	}
	if magic, _ := in.Peek(4); !bytes.Equal(magic, []byte("\n\r\r\n")) {
		old, err := pcapgo.NewReader(in)
		return func() (captured, error) {
			data, info, err := old.ReadPacketData()
			return frame(data, info, old.LinkType()), err
		}, err
	}
	reader, err := pcapgo.NewNgReader(in, pcapgo.NgReaderOptions{WantMixedLinkType: true})
	return func() (c captured, err error) {
		data, info, options, err := reader.ReadPacketDataWithOptions()
		if err != nil {
			return frame(data, info, 0), err
		}
		if c = frame(data, info, info.AncillaryData[0].(layers.LinkType)); options.DropCount != nil {
			c.Missed = int(min(*options.DropCount, 1<<32))
		}
		return c, nil
	}, err
}
