package kernel

// streamBlocks is an ordinary copy: Arm's server cores notice a run of whole
// lines being written and stop reading them first.
func streamBlocks(dst, src []byte) { move(dst, src) }
