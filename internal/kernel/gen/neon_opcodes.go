package main

import "fmt"

// opcode is a vector instruction, whose operands come in Arm's order: the result, and then the sources.
// One that Go's assembler lacks has bits, and its text is Arm's, which a test compares with a disassembler's.
type opcode struct {
	text string
	bits uint32
}

// registerFields are where the operands' numbers go in the bits.
var registerFields = [...]int{0, 5, 16}

var (
	fadd   = opcode{"fadd v%d.4s, v%d.4s, v%d.4s", 0x4e20d400}
	fsub   = opcode{"fsub v%d.4s, v%d.4s, v%d.4s", 0x4ea0d400}
	fmul   = opcode{"fmul v%d.4s, v%d.4s, v%d.4s", 0x6e20dc00}
	fdiv   = opcode{"fdiv v%d.4s, v%d.4s, v%d.4s", 0x6e20fc00}
	fmax   = opcode{"fmax v%d.4s, v%d.4s, v%d.4s", 0x4e20f400}
	fmin   = opcode{"fmin v%d.4s, v%d.4s, v%d.4s", 0x4ea0f400}
	faddp  = opcode{"faddp v%d.4s, v%d.4s, v%d.4s", 0x6e20d400}
	fcmeq  = opcode{"fcmeq v%d.4s, v%d.4s, v%d.4s", 0x4e20e400}
	fcmge  = opcode{"fcmge v%d.4s, v%d.4s, v%d.4s", 0x6e20e400}
	fcmgt  = opcode{"fcmgt v%d.4s, v%d.4s, v%d.4s", 0x6ea0e400}
	fabs   = opcode{"fabs v%d.4s, v%d.4s", 0x4ea0f800}
	fneg   = opcode{"fneg v%d.4s, v%d.4s", 0x6ea0f800}
	fsqrt  = opcode{"fsqrt v%d.4s, v%d.4s", 0x6ea1f800}
	frintn = opcode{"frintn v%d.4s, v%d.4s", 0x4e218800}
	fcvtns = opcode{"fcvtns v%d.4s, v%d.4s", 0x4e21a800}
	scvtf  = opcode{"scvtf v%d.4s, v%d.4s", 0x4e21d800}
	cmgt   = opcode{"cmgt v%d.4s, v%d.4s, v%d.4s", 0x4ea03400}
	saddlp = opcode{"saddlp v%d.4s, v%d.8h", 0x4e602800}

	fromFloat16  = opcode{"fcvtl v%d.4s, v%d.4h", 0x0e217800}
	toFloat16    = opcode{"fcvtn v%d.4h, v%d.4s", 0x0e216800}
	fromBFloat16 = opcode{"shll v%d.4s, v%d.4h, #16", 0x2e613800}
	upperHalves  = opcode{"shrn v%d.4h, v%d.4s, #16", 0x0f108400}
	faddDoubles  = opcode{"fadd v%d.2d, v%d.2d, v%d.2d", 0x4e60d400}
	faddpDoubles = opcode{"faddp v%d.2d, v%d.2d, v%d.2d", 0x6e60d400}

	// Each of these pairs widens the lower and the upper half of its sources.
	toDoubles  = [2]opcode{{"fcvtl v%d.2d, v%d.2s", 0x0e617800}, {"fcvtl2 v%d.2d, v%d.4s", 0x4e617800}}
	sxtl       = [2]opcode{{"sxtl v%d.8h, v%d.8b", 0x0f08a400}, {"sxtl2 v%d.8h, v%d.16b", 0x4f08a400}}
	smullBytes = [2]opcode{
		{"smull v%d.8h, v%d.8b, v%d.8b", 0x0e20c000}, {"smull2 v%d.8h, v%d.16b, v%d.16b", 0x4e20c000},
	}
	smlalBytes = [2]opcode{
		{"smlal v%d.8h, v%d.8b, v%d.8b", 0x0e208000}, {"smlal2 v%d.8h, v%d.16b, v%d.16b", 0x4e208000},
	}
	smullHalves = [2]opcode{{"smull v%d.4s, v%d.4h, v%d.4h", 0x0e60c000}, {"smull2 v%d.4s, v%d.8h, v%d.8h", 0x4e60c000}}
	smlalHalves = [2]opcode{{"smlal v%d.4s, v%d.4h, v%d.4h", 0x0e608000}, {"smlal2 v%d.4s, v%d.8h, v%d.8h", 0x4e608000}}
	umull       = [2]opcode{{"umull v%d.2d, v%d.2s, v%d.2s", 0x2ea0c000}, {"umull2 v%d.2d, v%d.4s, v%d.4s", 0x6ea0c000}}

	// This and sdotLane need the dot-product extension.
	sdot = opcode{"sdot v%d.4s, v%d.16b, v%d.16b", 0x4e809400}

	move      = opcode{text: "VMOV V%[2]d.B16, V%[1]d.B16"}
	everyByte = opcode{text: "VMOVI $%[2]d, V%[1]d.B16"}
	fmla      = threeOf("VFMLA", "S4")
	fmls      = threeOf("VFMLS", "S4")
	and       = threeOf("VAND", "B16")
	addWords  = threeOf("VADD", "S4")
)

// fmlaLane and sdotLane multiply by one 32-bit lane of their last operand.
func fmlaLane(lane int) opcode { return byLane("fmla v%d.4s, v%d.4s, v%d.s", 0x4f801000, lane) }
func sdotLane(lane int) opcode { return byLane("sdot v%d.4s, v%d.16b, v%d.4b", 0x4f80e000, lane) }

func byLane(text string, bits uint32, lane int) opcode {
	return opcode{fmt.Sprintf("%s[%d]", text, lane), bits | uint32(lane&1<<21|lane>>1<<11)}
}

func sshr(n uint8) opcode {
	return opcode{"sshr v%d.4s, v%d.4s, #" + fmt.Sprint(n), 0x4f000400 | uint32(64-n)<<16}
}

// threeOf is an instruction of Go's assembler on three vectors of one arrangement.
func threeOf(name, arrangement string) opcode {
	return opcode{text: fmt.Sprintf("%s V%%[3]d.%[2]s, V%%[2]d.%[2]s, V%%[1]d.%[2]s", name, arrangement)}
}

// shift is a shift of Go's assembler.
func shift(name, arrangement string, n uint8) opcode {
	return opcode{text: fmt.Sprintf("%s $%d, V%%[2]d.%[3]s, V%%[1]d.%[3]s", name, n, arrangement)}
}
