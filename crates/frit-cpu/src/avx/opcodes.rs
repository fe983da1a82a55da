//! The instructions that are used, as data: how each is encoded, and what the later passes must know of it.

use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::types::I64;

use super::program::Class;

/// Where the result and the three operands go. Only the second operand may be in memory, except in [`Shape::Fused`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// The result in `reg`, and the operands in `vvvv`, `r/m` and the immediate.
    Plain,
    /// A plain copy from memory, which a user of the result may do for itself.
    Load,
    /// The result overwrites the first operand in `reg`. The second is in `r/m`.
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
    pub is_vex: bool,
    pub prefix: Prefix,
    pub map: Map,
    pub opcode: u8,
    pub w: bool,
    pub l: bool,
    /// What `reg` holds if no operand does.
    pub digit: u8,
    pub immediate: Immediate,
    pub shape: Shape,
    pub effect: Effect,
    /// The class of the result.
    pub class: Class,
    /// The bytes that are read of an operand in memory. Zero if it must be a register, or is not read.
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
    setters!(prefix: Prefix, opcode: u8, w: bool, l: bool, digit: u8, shape: Shape, effect: Effect, class: Class);
    setters!(reads: u8, commutes: bool, immediate: Immediate);

    pub const fn byte(self, byte: u8) -> Self {
        self.immediate(Immediate::Byte(byte))
    }

    const fn xmm(self) -> Self {
        self.l(false).reads(16)
    }

    const fn commutative(self) -> Self {
        self.commutes(true)
    }

    pub const fn storing(self) -> Self {
        self.shape(Shape::Consume).effect(Effect::Stores)
    }

    const fn testing(self) -> Self {
        self.shape(Shape::Consume).effect(Effect::SetsFlags)
    }

    /// The same operation on general registers that hold `ty`.
    pub fn on(self, ty: Type) -> Self {
        self.w(ty == I64).reads(if ty == I64 { 8 } else { 4 })
    }

    /// The same operation on floats of `ty`, scalar or vector.
    pub fn of(self, ty: Type) -> Self {
        let prefix = match (ty.is_vector(), ty.lane_bits()) {
            (true, 32) => Prefix::None,
            (true, _) => Prefix::P66,
            (false, 32) => Prefix::F3,
            (false, _) => Prefix::F2,
        };
        self.prefix(prefix).sized(ty)
    }

    fn sized(self, ty: Type) -> Self {
        self.l(ty.is_vector()).reads(ty.bytes() as u8)
    }

    pub fn writes_memory(self) -> bool {
        matches!(self.effect, Effect::Stores | Effect::Locks)
    }
}

const fn vex(prefix: Prefix, map: Map, opcode: u8) -> Code {
    Code {
        is_vex: true,
        prefix,
        map,
        opcode,
        w: false,
        l: true,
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

const fn general(map: Map, opcode: u8) -> Code {
    Code { is_vex: false, ..vex(Prefix::None, map, opcode).l(false).class(Class::General).reads(4) }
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
pub const SHLX: Code = packed(M38, 0xf7).l(false).class(Class::General);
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

pub fn vmov_load(bytes: u32) -> Code {
    let code = float(0x10).shape(Shape::Load).l(bytes == 32).reads(bytes as u8);
    match bytes {
        4 => code.prefix(Prefix::F3),
        8 => code.prefix(Prefix::F2),
        _ => code,
    }
}

pub fn vmov_store(bytes: u32) -> Code {
    vmov_load(bytes).opcode(0x11).storing()
}

pub fn vround(ty: Type) -> Code {
    packed(M3A, 0x08 + u8::from(ty.lane_bits() == 64) + 2 * u8::from(!ty.is_vector())).sized(ty)
}

pub fn vucomis(ty: Type) -> Code {
    float(0x2e).prefix(if ty.bits() == 64 { Prefix::P66 } else { Prefix::None }).sized(ty).testing()
}

/// The 132 form, from which the allocator makes the other two.
pub fn vfma(ty: Type, negates_product: bool, negates_addend: bool) -> Code {
    let opcode = 0x98 + u8::from(!ty.is_vector()) + 2 * u8::from(negates_addend) + 4 * u8::from(negates_product);
    packed(M38, opcode).w(ty.lane_bits() == 64).sized(ty).shape(Shape::Fused)
}

pub const FMA_213: u8 = 0x10;
pub const FMA_231: u8 = 0x20;

/// An operation on 32-bit lanes, and the same on 64-bit ones.
pub struct Pair(Code, Code);

impl Pair {
    pub fn of(&self, ty: Type) -> Code {
        if ty.lane_bits() == 64 { self.1 } else { self.0 }
    }
}

pub const VPADD: Pair = Pair(packed(M0F, 0xfe).commutative(), packed(M0F, 0xd4).commutative());
pub const VPSUB: Pair = Pair(packed(M0F, 0xfa), packed(M0F, 0xfb));
pub const VPCMPEQ: Pair = Pair(packed(M0F, 0x76).commutative(), packed(M38, 0x29).commutative());
pub const VPCMPGT: Pair = Pair(packed(M0F, 0x66), packed(M38, 0x37));
/// Takes the digit of a kind of shift, and a count.
pub const VPSHIFT: Pair = Pair(packed(M0F, 0x72).shape(Shape::Shift), packed(M0F, 0x73).shape(Shape::Shift));
pub const VBROADCAST: Pair = Pair(packed(M38, 0x18).reads(4), packed(M38, 0x19).reads(8));

pub const VPSRLV: Code = packed(M38, 0x45);
pub const VPSRAVD: Code = packed(M38, 0x46);
pub const VPSLLV: Code = packed(M38, 0x47);
pub const VPMULLD: Code = packed(M38, 0x40).commutative();
pub const VPMULUDQ: Code = packed(M0F, 0xf4).commutative();
pub const VPMINSD: Code = packed(M38, 0x39).commutative();
pub const VPMINUD: Code = packed(M38, 0x3b).commutative();
pub const VPMAXSD: Code = packed(M38, 0x3d).commutative();
pub const VPMAXUD: Code = packed(M38, 0x3f).commutative();
pub const VPAND: Code = packed(M0F, 0xdb).commutative();
/// Inverts its first operand.
pub const VPANDN: Code = packed(M0F, 0xdf);
pub const VPOR: Code = packed(M0F, 0xeb).commutative();
pub const VPXOR: Code = packed(M0F, 0xef).commutative();
pub const VBLENDVPS: Code = packed(M3A, 0x4a);
pub const VPBLENDD: Code = packed(M3A, 0x02);
pub const VMOVAPS: Code = float(0x28);
pub const VMOVMSKPS: Code = float(0x50).class(Class::General).reads(0);
pub const VMASKMOVPS_STORE: Code = packed(M38, 0x2e).storing();
pub const VMOVD_FROM_GENERAL: Code = packed(M0F, 0x6e).xmm();
pub const VMOVD_TO_GENERAL: Code = packed(M0F, 0x7e).xmm().shape(Shape::Extract).class(Class::General);
pub const VPEXTRD: Code = packed(M3A, 0x16).xmm().shape(Shape::Extract).class(Class::General);
pub const VEXTRACT_HIGH: Code = packed(M3A, 0x19).shape(Shape::Extract).byte(1);
pub const VINSERT_HIGH: Code = packed(M3A, 0x18).reads(16).byte(1);
pub const VSWAP_HALVES: Code = packed(M3A, 0x06).byte(1);
pub const VPERMPS: Code = packed(M38, 0x16);
pub const VPERMPD: Code = packed(M3A, 0x01).w(true);
pub const VPERMILPS: Code = packed(M3A, 0x04);
pub const VSHUFPS: Code = float(0xc6);
pub const VPACKUSDW: Code = packed(M38, 0x2b).xmm();
pub const VPACKUSWB: Code = packed(M0F, 0x67).xmm();
pub const VPMOVSXDQ: Code = packed(M38, 0x25).reads(16);
pub const VPMOVZXBD: Code = packed(M38, 0x31).reads(8);
pub const VPMOVZXWD: Code = packed(M38, 0x33).reads(16);
pub const VPMOVZXDQ: Code = packed(M38, 0x35).reads(16);
pub const VCVTDQ2PS: Code = float(0x5b);
pub const VCVTTPS2DQ: Code = float(0x5b).prefix(Prefix::F3);
pub const VCVTDQ2PD: Code = float(0xe6).prefix(Prefix::F3).reads(16);
pub const VCVTTPD2DQ: Code = packed(M0F, 0xe6);
pub const VCVTPH2PS: Code = packed(M38, 0x13).reads(16);
/// Rounds to nearest even.
pub const VCVTPS2PH: Code = packed(M3A, 0x1d).shape(Shape::Extract).byte(0);
