// Package rig holds what the test rigs share. Each rig is a command below it.
package rig

import _ "embed"

// Provision is the script that gives a machine a soft-RoCE device.
//
//go:embed provision.sh
var Provision []byte
