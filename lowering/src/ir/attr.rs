use melior::ir::attribute::{
    ArrayAttribute, DenseElementsAttribute, DenseI32ArrayAttribute, DenseI64ArrayAttribute, DictionaryAttribute,
    FlatSymbolRefAttribute, FloatAttribute, IntegerAttribute, StringAttribute, TypeAttribute,
};
use melior::ir::{Attribute, AttributeLike};

use super::raw::spelling;
use super::{Attr, Cx, Type};

/// `text` as an MLIR string literal.
pub(crate) fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

impl Attr {
    /// The test comes first, since a conversion that fails prints the attribute for its error.
    fn kind<T: TryFrom<Attribute<'static>>>(self, test: fn(&Attribute<'static>) -> bool) -> Option<T> {
        T::try_from(Some(self.get()).filter(test)?).ok()
    }

    pub fn is_unit(self) -> bool {
        self.get().is_unit()
    }

    pub fn float(self) -> Option<f64> {
        self.kind::<FloatAttribute<'_>>(Attribute::is_float).map(|it| it.value())
    }

    pub fn int(self) -> Option<i64> {
        let integer: IntegerAttribute<'_> = self.kind(Attribute::is_integer)?;
        match Type::new(integer.r#type()).int_width() {
            Some(1) => Some(integer.unsigned_value() as i64),
            Some(65..) => None,
            _ => Some(integer.signed_value()),
        }
    }

    /// Whether it is the integer 0 or the float 0.0.
    pub fn is_zero(self) -> bool {
        self.int() == Some(0) || self.float().is_some_and(|it| it.to_bits() == 0)
    }

    /// The one value that a dense constant repeats.
    pub fn splat(self) -> Option<Self> {
        let dense: DenseElementsAttribute<'_> = self.kind(Attribute::is_dense_elements)?;
        dense.is_splat().then(|| Self::new(dense.splat_value()))
    }

    /// The elements of a dense constant of `index`, `i64` or `i32`.
    pub fn dense_ints(self) -> Option<Vec<i64>> {
        let dense: DenseElementsAttribute<'_> = self.kind(Attribute::is_dense_elements)?;
        let element = |at: usize| match Type::new(dense.r#type()).element().width()? {
            64 => dense.i64_element(at).ok(),
            32 => dense.i32_element(at).ok().map(i64::from),
            _ => None,
        };
        (0..dense.len()).map(element).collect()
    }

    pub fn ty(self) -> Option<Type> {
        Some(Type::new(self.kind::<TypeAttribute<'_>>(Attribute::is_type)?.value()))
    }

    pub fn elements(self) -> Option<Vec<Self>> {
        let array: ArrayAttribute<'_> = self.kind(Attribute::is_array)?;
        (0..array.len()).map(|at| array.element(at).ok().map(Self::new)).collect()
    }

    /// The numbers of an `array<i32: ..>`, an `array<i64: ..>` or a `[..]` of integers.
    pub fn ints(self) -> Option<Vec<i64>> {
        if let Some(array) = self.kind::<DenseI32ArrayAttribute<'_>>(Attribute::is_dense_i32_array) {
            (0..array.len()).map(|at| array.element(at).ok().map(i64::from)).collect()
        } else if let Some(array) = self.kind::<DenseI64ArrayAttribute<'_>>(Attribute::is_dense_i64_array) {
            (0..array.len()).map(|at| array.element(at).ok()).collect()
        } else {
            self.elements()?.into_iter().map(Self::int).collect()
        }
    }

    /// An entry of a dictionary.
    pub fn entry(self, name: &str) -> Option<Self> {
        self.kind::<DictionaryAttribute<'_>>(Attribute::is_dictionary)?.element_by_name(name).map(Self::new)
    }

    /// The last word of its spelling, which for a dialect's enum is the case: `add` in `#gpu<all_reduce_op add>`.
    pub fn case(self) -> String {
        let spelling = self.to_string();
        spelling.trim_end_matches('>').rsplit(['<', ' ']).next().unwrap_or_default().to_owned()
    }
}

impl Cx {
    pub fn int_attr(&self, ty: Type, value: i64) -> Attr {
        Attr::new(IntegerAttribute::new(ty.get(), value).into())
    }

    pub fn float_attr(&self, ty: Type, value: f64) -> Attr {
        Attr::new(FloatAttribute::new(self.melior(), ty.get(), value).into())
    }

    pub fn string_attr(&self, value: &str) -> Attr {
        Attr::new(StringAttribute::new(self.melior(), value).into())
    }

    pub fn symbol_attr(&self, name: &str) -> Attr {
        Attr::new(FlatSymbolRefAttribute::new(self.melior(), name).into())
    }

    pub fn type_attr(&self, ty: Type) -> Attr {
        Attr::new(TypeAttribute::new(ty.get()).into())
    }

    pub fn array_attr(&self, elements: &[Attr]) -> Attr {
        Attr::new(ArrayAttribute::new(self.melior(), &elements.iter().map(|it| it.get()).collect::<Vec<_>>()).into())
    }

    /// A dictionary without the entries of these names.
    pub fn without(&self, dictionary: Attr, names: &[&str]) -> Attr {
        let Some(old) = dictionary.kind::<DictionaryAttribute<'_>>(Attribute::is_dictionary) else { return dictionary };
        let mut entries: Vec<_> = (0..old.len()).flat_map(|at| old.element(at)).collect();
        entries.retain(|&(name, _)| !names.contains(&spelling(name).as_str()));
        Attr::new(DictionaryAttribute::new(self.melior(), &entries).into())
    }

    pub fn i32_array_attr(&self, values: &[i32]) -> Attr {
        Attr::new(DenseI32ArrayAttribute::new(self.melior(), values).into())
    }

    pub fn i64_array_attr(&self, values: &[i64]) -> Attr {
        Attr::new(DenseI64ArrayAttribute::new(self.melior(), values).into())
    }
}
