//! The instructions that are used, as data: how each is encoded, and what the later passes must know of it.

use frit_kernel::{Cell, Ty};
use frit_types::Direction;

use super::format::{Format, XMM};
use super::program::Class;

/// Where the result and the three operands go. Only the second operand may be in memory, except in [`Shape::Fused`].
/// A third operand in a mask register picks the lanes that the instruction works on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// The result in `reg`, and the operands in `vvvv`, `r/m` and the immediate.
    Plain,
    /// A plain copy from memory, which a user of the result may do for itself.
    Load,
    /// The result overwrites the first operand in `reg`. The others are in `r/m` and `vvvv`.
    Tied,
    /// The result overwrites the one operand in `r/m`.
    InPlace,
    /// The result in `vvvv`, and the one operand in `r/m`.
    Shift,
    /// The result in `r/m`, and the one operand in `reg`.
    Extract,
    /// No result. The operands are in `reg`, `r/m` and `vvvv`.
    Consume,
    /// The first operand times the second, plus the third. The allocator picks the one to overwrite and puts it first.
    Fused,
    /// 1 if the flags meet a condition, and else 0.
    Set,
    /// The first operand goes through `rax`, and `rdx` is lost too. The others are in `r/m` and `reg`.
    Accumulate(Accumulation),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Accumulation {
    HighProduct,
    Quotient { signed: bool },
    Exchange,
}

/// Arithmetic on general registers may spoil the flags too, so none is selected between a test and its reader.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Effect {
    None,
    SetsFlags,
    ReadsFlags,
    Stores,
    /// Stores under the `lock` prefix.
    Locks,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Immediate {
    None,
    Byte(u8),
    Word(i32),
}

/// The encodings that an instruction has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Legacy,
    Vex,
    /// VEX, which is shorter, if it can name the registers and the length.
    Either,
    Evex,
}

/// Numbered as in a VEX prefix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Prefix {
    None,
    P66,
    F3,
    F2,
}

/// The escape bytes before the opcode, numbered as in a VEX prefix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Map {
    None,
    M0F,
    M38,
    M3A,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Condition {
    Below = 2,
    AboveOrEqual = 3,
    Equal = 4,
    NotEqual = 5,
    BelowOrEqual = 6,
    Above = 7,
    Parity = 10,
    Less = 12,
    GreaterOrEqual = 13,
    LessOrEqual = 14,
    Greater = 15,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Code {
    pub form: Form,
    pub prefix: Prefix,
    pub map: Map,
    pub opcode: u8,
    pub w: bool,
    /// EVEX often tells the width of the lanes by `w`, where VEX does not.
    pub evex_w: bool,
    /// Whether the lanes that a mask leaves out become zero.
    pub zeroes: bool,
    /// The bytes of its longest vector.
    pub length: u8,
    /// What `reg` holds if no operand does.
    pub digit: u8,
    pub immediate: Immediate,
    pub shape: Shape,
    pub effect: Effect,
    /// The class of the result.
    pub class: Class,
    /// The bytes of an operand in memory, which is also the unit of a short offset in EVEX. Zero if it must be a
    /// register, or is not accessed.
    pub reads: u8,
    /// Whether the first two operands may change places.
    pub commutes: bool,
}

/// Methods that change one field each.
macro_rules! setters {
    ($($field:ident: $ty:ty),*) => {$(
        pub const fn $field(self, $field: $ty) -> Self {
            Self { $field, ..self }
        }
    )*};
}

impl Code {
    setters!(prefix: Prefix, opcode: u8, evex_w: bool, length: u8, digit: u8, shape: Shape, effect: Effect);
    setters!(class: Class, form: Form, zeroes: bool, reads: u8, commutes: bool, immediate: Immediate);

    pub const fn w(self, w: bool) -> Self {
        Self { w, evex_w: w, ..self }
    }

    /// The same with zeros where its mask has none.
    pub const fn masked(self) -> Self {
        self.form(Form::Evex).zeroes(true)
    }

    /// The same comparison, into a mask register.
    pub const fn to_mask(self) -> Self {
        self.form(Form::Evex).class(Class::Mask)
    }

    pub const fn byte(self, byte: u8) -> Self {
        self.immediate(Immediate::Byte(byte))
    }

    const fn xmm(self) -> Self {
        self.length(16).reads(16)
    }

    const fn commutative(self) -> Self {
        self.commutes(true)
    }

    pub const fn storing(self) -> Self {
        self.shape(Shape::Consume).effect(Effect::Stores).zeroes(false)
    }

    const fn testing(self) -> Self {
        self.shape(Shape::Consume).effect(Effect::SetsFlags)
    }

    /// The same operation on general registers that hold `format`.
    pub fn on(self, format: Format) -> Self {
        self.w(format.is_long()).reads(format.bytes as u8)
    }

    /// The same operation on floats, scalar or vector.
    pub fn of(self, format: Format) -> Self {
        let prefix = match (format.is_vector(), format.is_long()) {
            (true, false) => Prefix::None,
            (true, true) => Prefix::P66,
            (false, false) => Prefix::F3,
            (false, true) => Prefix::F2,
        };
        self.prefix(prefix).sized(format)
    }

    /// The same operation on the shortest vectors that hold `format`.
    pub fn at(self, format: Format) -> Self {
        let bytes = format.bytes.max(XMM) as u8;
        self.length(bytes).reads(bytes)
    }

    /// The same with an operand that is half as long as the result.
    pub fn widening(self, result: Format) -> Self {
        self.at(result).reads(result.bytes as u8 / 2)
    }

    fn sized(self, format: Format) -> Self {
        self.at(format).reads(format.bytes as u8).evex_w(format.is_long())
    }

    pub fn writes_memory(self) -> bool {
        matches!(self.effect, Effect::Stores | Effect::Locks)
    }
}

const fn vex(prefix: Prefix, map: Map, opcode: u8) -> Code {
    Code {
        form: Form::Either,
        prefix,
        map,
        opcode,
        w: false,
        evex_w: false,
        zeroes: false,
        length: 32,
        digit: 0,
        immediate: Immediate::None,
        shape: Shape::Plain,
        effect: Effect::None,
        class: Class::Vector,
        reads: 32,
        commutes: false,
    }
}

const fn float(opcode: u8) -> Code {
    vex(Prefix::None, M0F, opcode)
}

const fn packed(map: Map, opcode: u8) -> Code {
    vex(Prefix::P66, map, opcode)
}

const fn vex_only(map: Map, opcode: u8) -> Code {
    packed(map, opcode).form(Form::Vex)
}

const fn evex(map: Map, opcode: u8) -> Code {
    packed(map, opcode).form(Form::Evex)
}

/// On the 16 low bits of mask registers. With [`Prefix::P66`] it is on 8.
const fn mask(opcode: u8) -> Code {
    float(opcode).form(Form::Vex).class(Class::Mask).length(16).reads(0)
}

const fn general(map: Map, opcode: u8) -> Code {
    Code { form: Form::Legacy, ..vex(Prefix::None, map, opcode).length(16).class(Class::General).reads(4) }
}

const fn basic(opcode: u8) -> Code {
    general(Map::None, opcode)
}

use Map::{M0F, M3A, M38};

pub const MOV: Code = basic(0x8b);
pub const MOV_STORE: Code = basic(0x89).storing();
pub const MOV_STORE_BYTE: Code = basic(0x88).storing();
pub const MOV_STORE_HALF: Code = MOV_STORE.prefix(Prefix::P66);
pub const MOVZX_BYTE: Code = general(M0F, 0xb6).reads(1);
pub const MOVZX_HALF: Code = general(M0F, 0xb7).reads(2);
pub const MOVSXD: Code = basic(0x63).w(true);
pub const LEA: Code = basic(0x8d).reads(0);
// The digit of these is that of their form with an immediate.
pub const OR: Code = basic(0x0b).digit(1).shape(Shape::Tied).commutative();
pub const AND: Code = basic(0x23).digit(4).shape(Shape::Tied).commutative();
pub const SUB: Code = basic(0x2b).digit(5).shape(Shape::Tied);
pub const XOR: Code = basic(0x33).digit(6).shape(Shape::Tied).commutative();
pub const CMP: Code = basic(0x3b).digit(7).testing();
pub const TEST: Code = basic(0x85).testing();
pub const NOT: Code = basic(0xf7).digit(2).shape(Shape::InPlace);
pub const NEG: Code = NOT.digit(3);
pub const IMUL: Code = general(M0F, 0xaf).shape(Shape::Tied).commutative();
pub const IMUL_IMMEDIATE: Code = basic(0x69);
pub const MUL: Code = basic(0xf7).digit(4).shape(Shape::Accumulate(Accumulation::HighProduct));
pub const DIV: Code = basic(0xf7).digit(6).shape(Shape::Accumulate(Accumulation::Quotient { signed: false }));
pub const IDIV: Code = basic(0xf7).digit(7).shape(Shape::Accumulate(Accumulation::Quotient { signed: true }));
pub const SHL: Code = basic(0xc1).digit(4).shape(Shape::InPlace);
pub const SHR: Code = SHL.digit(5);
pub const SAR: Code = SHL.digit(7);
pub const SHLX: Code = vex_only(M38, 0xf7).length(16).class(Class::General);
pub const SHRX: Code = SHLX.prefix(Prefix::F2);
pub const SARX: Code = SHLX.prefix(Prefix::F3);
pub const POPCNT: Code = general(M0F, 0xb8).prefix(Prefix::F3);
pub const TZCNT: Code = POPCNT.opcode(0xbc);
pub const LZCNT: Code = POPCNT.opcode(0xbd);
pub const XADD: Code = general(M0F, 0xc1).shape(Shape::Tied).effect(Effect::Locks);
pub const CMPXCHG: Code = general(M0F, 0xb1).shape(Shape::Accumulate(Accumulation::Exchange)).effect(Effect::Locks);

/// The form of `OR`, `AND`, `SUB`, `XOR` or `CMP` whose last operand is a number.
pub fn with_immediate(code: Code, value: i32) -> Code {
    let code = if code.shape == Shape::Tied { code.shape(Shape::InPlace).commutes(false) } else { code };
    match i8::try_from(value) {
        Ok(byte) => code.opcode(0x83).byte(byte as u8),
        Err(_) => code.opcode(0x81).immediate(Immediate::Word(value)),
    }
}

pub fn cmov(condition: Condition) -> Code {
    general(M0F, 0x40 + condition as u8).shape(Shape::Tied).effect(Effect::ReadsFlags)
}

pub fn set(condition: Condition) -> Code {
    general(M0F, 0x90 + condition as u8).shape(Shape::Set).effect(Effect::ReadsFlags)
}

// These are for vectors of `f32`, until `Code::of` says otherwise.
pub const VSQRT: Code = float(0x51);
pub const VADD: Code = float(0x58).commutative();
pub const VMUL: Code = float(0x59).commutative();
pub const VSUB: Code = float(0x5c);
pub const VMIN: Code = float(0x5d);
pub const VDIV: Code = float(0x5e);
pub const VMAX: Code = float(0x5f);
pub const VCMP: Code = float(0xc2);
/// To the other width of float.
pub const VCVT_FLOAT: Code = float(0x5a);
pub const VCVT_FROM_GENERAL: Code = float(0x2a);
pub const VCVTT_TO_GENERAL: Code = float(0x2c).class(Class::General);

pub fn vmov_load(bytes: usize) -> Code {
    let code = float(0x10).shape(Shape::Load).length(bytes.max(XMM) as u8).reads(bytes as u8);
    match bytes {
        4 => code.prefix(Prefix::F3),
        8 => code.prefix(Prefix::F2).evex_w(true),
        _ => code,
    }
}

pub fn vmov_store(bytes: usize) -> Code {
    vmov_load(bytes).opcode(0x11).storing()
}

pub fn vround(format: Format) -> Code {
    packed(M3A, 0x08 + u8::from(format.is_long()) + 2 * u8::from(!format.is_vector())).sized(format)
}

pub fn vucomis(format: Format) -> Code {
    float(0x2e).prefix(if format.is_long() { Prefix::P66 } else { Prefix::None }).sized(format).testing()
}

/// The 132 form, from which the allocator makes the other two.
pub fn vfma(format: Format, negates_product: bool, negates_addend: bool) -> Code {
    let opcode = 0x98 + u8::from(!format.is_vector()) + 2 * u8::from(negates_addend) + 4 * u8::from(negates_product);
    packed(M38, opcode).w(format.is_long()).sized(format).shape(Shape::Fused)
}

pub const FMA_213: u8 = 0x10;
pub const FMA_231: u8 = 0x20;

pub fn vbroadcast(format: Format) -> Code {
    packed(M38, 0x18 + u8::from(format.is_long()))
        .at(format)
        .reads(format.scalar().bytes as u8)
        .evex_w(format.is_long())
}

/// Repeats 16 or 32 bytes of memory.
pub fn vbroadcast_piece(format: Format, bytes: usize) -> Code {
    packed(M38, if bytes == XMM { 0x1a } else { 0x1b }).at(format).reads(bytes as u8)
}

/// Takes the number of a piece of 16 or 32 bytes.
pub fn vinsert(format: Format, bytes: usize) -> Code {
    packed(M3A, if bytes == XMM { 0x18 } else { 0x1a }).at(format).reads(bytes as u8)
}

pub fn vextract(format: Format, bytes: usize) -> Code {
    let code = vinsert(format, bytes);
    code.opcode(code.opcode + 1).shape(Shape::Extract)
}

/// Picks pieces of 16 bytes from the longest register, which is both operands.
pub fn vshuffle_quads(format: Format, picks: [usize; 4]) -> Code {
    match format.bytes {
        32 => vex_only(M3A, 0x06).byte((picks[1] << 4 | picks[0]) as u8),
        _ => evex(M3A, 0x23).at(format).byte(picks.iter().rev().fold(0, |bits, &pick| bits << 2 | pick as u8)),
    }
}

/// From narrow cells to 32-bit lanes.
pub fn vpmovzx(cell: Cell, format: Format) -> Code {
    if cell == Cell::U8 { VPMOVZXBD } else { VPMOVZXWD }.at(format).reads((cell.bytes() * format.lanes()) as u8)
}

/// The same with signs.
pub fn vpmovsx(cell: Cell, format: Format) -> Code {
    vpmovzx(cell, format).opcode(if cell == Cell::U8 { 0x21 } else { 0x23 })
}

/// An operation on 32-bit lanes, and the same on 64-bit ones.
pub struct Pair(Code, Code);

impl Pair {
    /// With an opcode for each.
    const fn new(short: Code, map: Map, opcode: u8) -> Self {
        Self(short, Code { map, opcode, evex_w: true, ..short })
    }

    /// They differ in `w`.
    const fn by_w(short: Code) -> Self {
        Self(short, short.w(true))
    }

    /// They differ in `w`, and AVX2 has only the first.
    const fn short(short: Code) -> Self {
        Self(short, short.w(true).form(Form::Evex))
    }

    pub fn of(&self, format: Format) -> Code {
        if format.is_long() { self.1 } else { self.0 }.at(format)
    }
}

const fn shift(digit: u8) -> Code {
    packed(M0F, 0x72).shape(Shape::Shift).digit(digit)
}

pub const VPADD: Pair = Pair::new(packed(M0F, 0xfe).commutative(), M0F, 0xd4);
pub const VPSUB: Pair = Pair::new(packed(M0F, 0xfa), M0F, 0xfb);
pub const VPCMPEQ: Pair = Pair::new(vex_only(M0F, 0x76).commutative(), M38, 0x29);
pub const VPCMPGT: Pair = Pair::new(vex_only(M0F, 0x66), M38, 0x37);
// These three take a count.
pub const VPSLL: Pair = Pair::new(shift(6), M0F, 0x73);
pub const VPSRL: Pair = Pair::new(shift(2), M0F, 0x73);
pub const VPSRA: Pair = Pair::short(shift(4));
pub const VPSLLV: Pair = Pair::by_w(packed(M38, 0x47));
pub const VPSRLV: Pair = Pair::by_w(packed(M38, 0x45));
pub const VPSRAV: Pair = Pair::short(packed(M38, 0x46));
pub const VPMULL: Pair = Pair::short(packed(M38, 0x40).commutative());
pub const VPMINS: Pair = Pair::short(packed(M38, 0x39).commutative());
pub const VPMINU: Pair = Pair::short(packed(M38, 0x3b).commutative());
pub const VPMAXS: Pair = Pair::short(packed(M38, 0x3d).commutative());
pub const VPMAXU: Pair = Pair::short(packed(M38, 0x3f).commutative());

pub const VPMULUDQ: Code = packed(M0F, 0xf4).evex_w(true).commutative();
pub const VPAND: Code = packed(M0F, 0xdb).commutative();
/// Inverts its first operand.
pub const VPANDN: Code = packed(M0F, 0xdf);
pub const VPOR: Code = packed(M0F, 0xeb).commutative();
pub const VPXOR: Code = packed(M0F, 0xef).commutative();
pub const VBLENDVPS: Code = vex_only(M3A, 0x4a);
pub const VPBLENDD: Code = vex_only(M3A, 0x02);
pub const VMOVAPS: Code = float(0x28);
pub const VMOVMSKPS: Code = float(0x50).form(Form::Vex).class(Class::General).reads(0);
pub const VMASKMOVPS_STORE: Code = vex_only(M38, 0x2e).storing();
pub const VMOVD_FROM_GENERAL: Code = packed(M0F, 0x6e).xmm();
pub const VMOVD_TO_GENERAL: Code = packed(M0F, 0x7e).xmm().shape(Shape::Extract).class(Class::General);
pub const VPEXTRD: Code = packed(M3A, 0x16).xmm().shape(Shape::Extract).class(Class::General);
pub const VPEXTRB: Code = VPEXTRD.opcode(0x14).reads(1);
pub const VPEXTRW: Code = VPEXTRD.opcode(0x15).reads(2);
pub const VPERMPS: Code = packed(M38, 0x16);
pub const VPERMPD: Code = packed(M3A, 0x01).w(true);
pub const VPERMILPS: Code = packed(M3A, 0x04);
pub const VSHUFPS: Code = float(0xc6);
pub const VPACKUSDW: Code = packed(M38, 0x2b).xmm();
pub const VPACKUSWB: Code = packed(M0F, 0x67).xmm();
pub const VPMOVSXDQ: Code = packed(M38, 0x25);
pub const VPMOVZXBD: Code = packed(M38, 0x31);
pub const VPMOVZXWD: Code = packed(M38, 0x33);
pub const VPMOVZXDQ: Code = packed(M38, 0x35);
pub const VCVTDQ2PS: Code = float(0x5b);
pub const VCVTTPS2DQ: Code = float(0x5b).prefix(Prefix::F3);
pub const VCVTDQ2PD: Code = float(0xe6).prefix(Prefix::F3).reads(16);
pub const VCVTTPD2DQ: Code = packed(M0F, 0xe6).evex_w(true);
pub const VCVTPH2PS: Code = packed(M38, 0x13);
/// Rounds to nearest even.
pub const VCVTPS2PH: Code = packed(M3A, 0x1d).shape(Shape::Extract).byte(0);
pub const VPINSRD: Code = packed(M3A, 0x22).xmm();
pub const VPINSRB: Code = VPINSRD.opcode(0x20).reads(1);
pub const VPINSRW: Code = packed(M0F, 0xc4).xmm().reads(2);
pub const VINSERTPS: Code = packed(M3A, 0x21).xmm().reads(4);
pub const VUNPCKLPD: Code = packed(M0F, 0x14).xmm().evex_w(true);

// The rest is AVX-512.
pub const KAND: Code = mask(0x41).length(32).commutative();
pub const KOR: Code = KAND.opcode(0x45);
pub const KXOR: Code = KAND.opcode(0x47);
pub const KNOT: Code = mask(0x44);
/// The low byte of the first operand above that of the second.
pub const KUNPCKBW: Code = mask(0x4b).length(32).prefix(Prefix::P66);
pub const KSHIFTR: Code = Code { map: M3A, ..mask(0x30).prefix(Prefix::P66).w(true) };
pub const KORTEST: Code = mask(0x98).testing();
pub const KMOV_FROM_GENERAL: Code = mask(0x92);
pub const KMOV_TO_GENERAL: Code = mask(0x93).class(Class::General);
/// All 64 bits, as the next.
pub const KMOV: Code = mask(0x90).w(true);
pub const KMOV_STORE: Code = KMOV.opcode(0x91).storing();

/// The second operand in the lanes of a mask, and the first in the others.
pub const VBLENDM: Pair = Pair::by_w(evex(M38, 0x65));
pub const VPBROADCAST_GENERAL: Pair = Pair::by_w(evex(M38, 0x7c));
pub const VPOPCNT: Pair = Pair::by_w(evex(M38, 0x55));
pub const VPLZCNT: Pair = Pair::by_w(evex(M38, 0x44));
pub const VPROL: Pair = Pair::by_w(shift(1).form(Form::Evex));
/// Picks words from the first two operands by the third.
pub const VPERMT2PS: Code = evex(M38, 0x7f).shape(Shape::Tied);
pub const VPERMT2B: Code = VPERMT2PS.opcode(0x7d);
pub const VMOVDQU8_LOAD: Code = evex(M0F, 0x6f).prefix(Prefix::F2).masked();
pub const VPERMB: Code = evex(M38, 0x8d);
pub const VMOVDQU8_STORE: Code = evex(M0F, 0x7f).prefix(Prefix::F2).storing();
pub const VPMOVQD: Code = evex(M38, 0x35).prefix(Prefix::F3).shape(Shape::Extract);

pub fn vmov_masked(format: Format) -> Code {
    let prefix = if format.is_long() { Prefix::P66 } else { Prefix::None };
    float(0x10).prefix(prefix).w(format.is_long()).at(format).masked()
}

/// From 32-bit lanes to narrow cells.
pub fn vpmov_narrow(cell: Cell, format: Format) -> Code {
    vpmovzx(cell, format).form(Form::Evex).prefix(Prefix::F3).shape(Shape::Extract)
}

pub fn vpcmp(direction: Direction, signed: bool, format: Format) -> Code {
    let relation = match direction {
        Direction::Eq => 0,
        Direction::Lt => 1,
        Direction::Le => 2,
        Direction::Ne => 4,
        Direction::Ge => 5,
        Direction::Gt => 6,
    };
    let code = evex(M3A, 0x1e + u8::from(signed)).w(format.is_long()).at(format).to_mask();
    code.byte(relation).commutes(direction == direction.swapped())
}

/// The least or the greatest of two numbers, with its own sign. It counts -0 as less than +0.
pub fn vrange(format: Format, is_min: bool) -> Code {
    evex(M3A, 0x50 + u8::from(!format.is_vector())).sized(format).byte(0b100 | u8::from(!is_min)).commutative()
}

/// Between vectors of integers and of floats. A float is truncated.
pub fn vcvt(signed: bool, from: Format, to: Format) -> Code {
    let (prefix, opcode) = match (from.lane, to.lane, signed) {
        (_, Ty::F32, true) => (Prefix::None, 0x5b),
        (_, Ty::F32, false) => (Prefix::F2, 0x7a),
        (_, Ty::F64, true) => (Prefix::F3, 0xe6),
        (_, Ty::F64, false) => (Prefix::F3, 0x7a),
        (_, Ty::I64, true) => (Prefix::P66, 0x7a),
        (_, Ty::I64, false) => (Prefix::P66, 0x78),
        (Ty::F32, _, true) => (Prefix::F3, 0x5b),
        (_, _, true) => (Prefix::P66, 0xe6),
        (_, _, false) => (Prefix::None, 0x78),
    };
    evex(M0F, opcode).prefix(prefix).w(from.is_long()).length(from.bytes.max(to.bytes) as u8).reads(from.bytes as u8)
}
