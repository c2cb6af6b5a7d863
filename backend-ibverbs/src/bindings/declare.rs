//! Macros that declare types, and record for the header check what each declaration claims.

/// C enums, as modules of constants, and sets of flags, as wrappers.
macro_rules! constants {
    (
        $(enum $enum:ident { $($variant:ident = $value:expr,)* })*
        $(flags $flags:ident { $($flag:ident = $bit:literal,)* })*
    ) => {
        $(pub mod $enum {
            pub type Type = u32;
            $(pub const $variant: Type = $value;)*
        })*

        $(#[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $flags(pub u32);

        impl $flags {
            $(pub const $flag: Self = Self(1 << $bit);)*
        }

        impl std::ops::BitOr for $flags {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl std::ops::BitOrAssign for $flags {
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        })*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u32)] = &[
            $($((stringify!($variant), $enum::$variant),)*)*
            $($((stringify!($flag), $flags::$flag.0),)*)*
        ];
    };
}

/// C structs. A private field stands for members that are not used, and is not checked.
macro_rules! structs {
    ($($(#[$doc:meta])* struct $name:ident { $($vis:vis $field:ident: $type:ty,)* })*) => {
        $($(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $($vis $field: $type,)*
        })*

        /// Each struct's name and size, and each field's name, offset and size.
        #[cfg(test)]
        pub(super) const STRUCTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}
