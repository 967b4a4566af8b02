package main

import "math/rand/v2"

// dice makes every choice for one site.
type dice struct{ *rand.Rand }

func (d dice) percent(chance int) bool { return d.IntN(100) < chance }

// pick takes one of the values. Repeat a value to make it likelier.
func pick[T any](d dice, values ...T) T { return values[d.IntN(len(values))] }

// mode is a request, as a user writes it. Empty is none.
type mode string

const (
	shared     mode = "shared"
	exclusive  mode = "exclusive"
	prohibited mode = "prohibited"
	mps        mode = "mps"
)

// ofGPU returns the compute mode that a request stands for.
func (m mode) ofGPU() mode {
	if m == mps {
		return exclusive
	}
	return m
}

var byInitial = map[byte]mode{'S': shared, 'E': exclusive, 'P': prohibited}

func (m mode) stricterThan(other mode) bool {
	rank := map[mode]int{shared: 0, exclusive: 1, prohibited: 2}
	return rank[m] > rank[other]
}
