package order

// Fence orders all earlier loads and stores before all later ones.
func Fence()

// LoadFence orders earlier loads before later loads.
func LoadFence()
