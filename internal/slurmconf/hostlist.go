package slurmconf

import (
	"fmt"
	"strconv"
	"strings"
)

// maxNames bounds what one expression may expand to.
const maxNames = 1 << 18

// expand turns Slurm's "a[1-2,05],b" into a1, a2, a05 and b. What it cannot read, it
// leaves out.
func expand(list string) []string {
	var names []string
	depth, from := 0, 0
	for i, c := range []byte(list + ",") {
		switch {
		case c == '[':
			depth++
		case c == ']':
			depth--
		case c == ',' && depth == 0:
			names = expandOne(names, list[from:i])
			from = i + 1
		}
	}
	return names
}

func expandOne(names []string, pattern string) []string {
	partial := []string{""}
	for {
		prefix, rest, hasRange := strings.Cut(pattern, "[")
		ranges, after, closed := strings.Cut(rest, "]")
		numbers := []string{""}
		if hasRange {
			numbers = expandRanges(ranges)
		}
		if hasRange != closed || len(names)+len(partial)*len(numbers) > maxNames {
			return names
		}
		var longer []string
		for _, start := range partial {
			for _, number := range numbers {
				longer = append(longer, start+prefix+number)
			}
		}
		if partial, pattern = longer, after; !hasRange {
			return append(names, partial...)
		}
	}
}

func expandRanges(ranges string) []string {
	var numbers []string
	for span := range strings.SplitSeq(ranges, ",") {
		first, last, isSpan := strings.Cut(span, "-")
		if !isSpan {
			last = first
		}
		low, lowErr := strconv.ParseUint(first, 10, 32)
		high, highErr := strconv.ParseUint(last, 10, 32)
		if lowErr != nil || highErr != nil || high < low || uint64(len(numbers))+high-low > maxNames {
			return nil
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(first), n))
		}
	}
	return numbers
}
