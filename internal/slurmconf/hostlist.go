package slurmconf

import (
	"fmt"
	"strconv"
	"strings"
)

// maxNames bounds what one expression may expand to.
const maxNames = 1 << 18

// Expand turns Slurm's "a[1-2,05],b" into a1, a2, a05 and b. It returns nil for a list
// that it cannot read.
func Expand(list string) (names []string) {
	partial := []string{""}
	for list += ","; list != ""; {
		end := strings.IndexAny(list, "[],")
		text, mark, numbers := list[:end], list[end], []string{""}
		if list = list[end+1:]; mark == '[' {
			var ranges string
			ranges, list, _ = strings.Cut(list, "]")
			numbers = expandRanges(ranges)
		}
		if mark == ']' || numbers == nil || len(names)+len(partial)*len(numbers) > maxNames {
			return nil
		}
		var longer []string
		for i := range len(partial) * len(numbers) {
			longer = append(longer, partial[i/len(numbers)]+text+numbers[i%len(numbers)])
		}
		if partial = longer; mark == ',' {
			names, partial = append(names, partial...), []string{""}
		}
	}
	return names
}

func expandRanges(ranges string) (numbers []string) {
	for span := range strings.SplitSeq(ranges, ",") {
		ends := strings.SplitN(span, "-", 2)
		low, lowErr := strconv.ParseUint(ends[0], 10, 32)
		high, highErr := strconv.ParseUint(ends[len(ends)-1], 10, 32)
		if lowErr != nil || highErr != nil || high < low || uint64(len(numbers))+high-low > maxNames {
			return nil
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(ends[0]), n))
		}
	}
	return numbers
}
